import sys
from io import BytesIO

import pytest

from tooltune.data.errors import UserError
from tooltune.rollout.agents.file_text import file_text

PDF = b"""%PDF-1.1
1 0 obj <</Type/Catalog/Pages 2 0 R>> endobj
2 0 obj <</Type/Pages/Kids[3 0 R]/Count 1>> endobj
3 0 obj <</Type/Page/Parent 2 0 R/MediaBox[0 0 300 99]/Contents 4 0 R
/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>>> endobj
4 0 obj <</Length 39>> stream
BT /F 12 Tf 9 50 Td (Door code 42) Tj ET
endstream endobj
trailer <</Root 1 0 R>>
%%EOF"""


def test_spreadsheets_and_pdfs_give_their_text():
    from openpyxl import Workbook

    book, saved = Workbook(), BytesIO()
    for row in (["name", "code"], ["door", 42]):
        book.active.append(row)
    book.save(saved)
    assert "| door | 42 |" in file_text("Codes.XLSX", saved.getvalue(), 99)
    assert file_text("codes.pdf", PDF, 99) == "Door code 42"
    assert file_text("cut.xlsx", saved.getvalue()[:99], 99).startswith("[Not shown")


def test_without_markitdown_a_document_is_not_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "markitdown", None)
    with pytest.raises(UserError, match=r"codes\.pdf.*`documents` extra"):
        file_text("codes.pdf", PDF, 99)
