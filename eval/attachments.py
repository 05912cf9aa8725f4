"""The files that come with a benchmark's questions."""

import base64
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ..data.errors import UserError
from .downloads import download


@dataclass(frozen=True)
class InlineImage:
    encoded: str
    """Base64, or a data URL."""

    @property
    def name(self) -> str:
        kind = self.encoded[:40].partition(";")[0].removeprefix("data:image/")
        return f"image.{kind if self.encoded.startswith('data:') and kind.isalnum() else 'png'}"

    def read(self) -> bytes:
        try:
            return base64.b64decode(self.encoded.rpartition(",")[2], validate=True)
        except ValueError:
            raise UserError("Its image is neither base64 nor a data URL.") from None


@dataclass(frozen=True)
class NamedFile:
    path: PurePosixPath
    origin: str
    """The file or the Hub id that the row came from."""

    @property
    def name(self) -> str:
        return self.path.name

    def read(self) -> bytes:
        if not Path(self.origin).is_file():
            return download(self.origin.partition(":")[0], str(self.path)).read_bytes()
        # Paths were often written on another machine. Only the data's own folder is searched, so that a row cannot
        # hand the model any other file.
        folder, parts = (
            Path(self.origin).parent,
            [part for part in self.path.parts if part.strip("/") not in ("", "..")],
        )
        for start in range(len(parts)):
            if (file := folder.joinpath(*parts[start:])).is_file():
                return file.read_bytes()
        raise UserError(f"Its attachment {self.name} is not in {folder}.")
