"""The text of an attached file."""

from io import BytesIO
from pathlib import PurePosixPath

from ...data.errors import UserError

# markitdown's converter for each. Its own choice of converter would send audio to an online service.
_CONVERTERS = {
    ".pdf": "PdfConverter",
    ".xlsx": "XlsxConverter",
    ".xls": "XlsConverter",
    ".docx": "DocxConverter",
    ".pptx": "PptxConverter",
}
_MISSING = "file_content needs markitdown to read {}. Install tooltune's `documents` extra."


def file_text(name: str, content: bytes, max_chars: int) -> str:
    """A file without text that can be read gives a note in brackets."""
    if (suffix := PurePosixPath(name).suffix.lower()) in _CONVERTERS:
        if not (text := _document_text(name, suffix, content)):
            return f"[Not shown: no text can be read from this {suffix} file.]"
    else:
        try:
            text = content.decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeError:
            text = "\0"
        if "\0" in text:
            return f"[Not shown: {len(content)} bytes that are not UTF-8 text.]"
    return text if len(text) <= max_chars else f"{text[:max_chars]}\n[Cut at {max_chars} of {len(text)} characters.]"


def _document_text(name: str, suffix: str, content: bytes) -> str:
    try:
        from markitdown import MissingDependencyException, StreamInfo, converters
    except ImportError:
        raise UserError(_MISSING.format(name)) from None
    converter = getattr(converters, _CONVERTERS[suffix])()
    try:
        return converter.convert(BytesIO(content), StreamInfo(extension=suffix)).markdown.strip()
    except MissingDependencyException:
        raise UserError(_MISSING.format(name)) from None
    except Exception:  # each format's library has its own errors for a damaged file
        return ""
