import datetime
import io
import re
import zipfile

import openpyxl
import pytest

from sockeye_like.core.errors import UserError
from sockeye_like.data.audio.corpora import read_manifest
from sockeye_like.inference.text.glossary import Glossary
from test.helpers.tables import PAIRS, read

HEADER = ["English", "German"]
MOMENT = datetime.datetime(2024, 3, 5, 14, 7, 9)
#: A value, its format, and what LibreOffice shows for it
SHOWN = [
    (7, "General", "7"),
    (100.0, "General", "100"),
    (0.1 + 0.2, "General", "0.3"),
    (-2.5, "General", "-2.5"),
    (7, "000", "007"),
    (2.5, "0", "3"),
    (1234.5, "#,##0.00", "1,234.50"),
    (0.125, "0.0%", "12.5%"),
    (19.9, '"$"#,##0.00', "$19.90"),
    (19.9, "#,##0.00\\ [$€-409]", "19.90 €"),
    (-5, "0;[Red](0)", "(5)"),
    (1.5, '0.0## "kg"', "1.5 kg"),
    (12345, "0.00E+00", "1.23E+04"),
    (5551234, "000\\-0000", "555-1234"),
    (True, "General", "TRUE"),
    (MOMENT, "dd\\.mm\\.yyyy", "05.03.2024"),
    (MOMENT, "d-mmm-yy", "5-Mar-24"),
    (MOMENT, "[$-407]dddd, d\\. mmmm yyyy", "Dienstag, 5. März 2024"),
    (MOMENT, "yyyy-mm-dd hh:mm:ss", "2024-03-05 14:07:09"),
    (MOMENT.time(), "h:mm AM/PM", "2:07 PM"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
]


def workbook(sheets, hidden=()):
    """A cell is a value, or a value with its format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row, cells in enumerate(rows, 1):
            for column, given in enumerate(cells, 1):
                value, pattern = given if isinstance(given, tuple) else (given, None)
                cell = sheet.cell(row, column, value)
                cell.number_format = pattern or cell.number_format
                cell.data_type = "s" if value == "=1+1" else cell.data_type
    book.save(content := io.BytesIO())
    return content.getvalue()


def edited(content, old, new):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(result, "w") as target:
        assert any(old in source.read(name) for name in source.namelist())
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(old, new))
    return result.getvalue()


def test_titles_gaps_and_several_sheets(text_file, caplog):
    sheets = {
        "Notes": [["Author", "Ann"], ["Checked", "no"]],
        "May": [["Our corpus"], [], [None, *HEADER], [None, *PAIRS[0]], [], [None, *PAIRS[1]]],
        "French": [["English", "French"], ["a", "b"]],
        "Old": [HEADER, ["a", "b"]],
        "June": [HEADER[::-1], PAIRS[2][::-1]],
    }
    assert read(text_file(workbook(sheets, hidden=["Old"]), "a.xlsx")) == PAIRS
    assert re.search("'Notes', 'French'.*hidden.*'Old'.*'May', 'June'", caplog.text)


def test_without_a_header_or_an_ending(text_file):
    assert read(text_file(workbook({"a": [*PAIRS, ["short"]], "b": [["A note"]]}), "data")) == [*PAIRS, ["short", ""]]


def test_numbers_and_dates_are_read_as_they_are_shown(text_file):
    rows = [[(value, pattern), shown] for value, pattern, shown in SHOWN]
    assert read(text_file(workbook({"a": [HEADER, *rows]}), "a.xlsx")) == [[shown] * 2 for *_, shown in SHOWN]


def test_a_formula_gives_its_stored_value(text_file):
    content = workbook({"a": [[*HEADER, "Note"], ["a", "b_x000D_\nc", "#N/A"], ["d", "=UPPER(A3)", "=A1"]]})
    with pytest.raises(UserError, match="row 3: .*formula.*B3"):
        read(text_file(content, "a.xlsx"))
    start, end = b'<c r="B3"><f>UPPER(A3)</f>', b"<v>0</v></c><c>"
    with pytest.raises(UserError, match="row 3: .*formula.*B3"):
        read(text_file(edited(content, start, start + end), "b.xlsx"))
    calculated = edited(content, start, b'<c r="B3" t="str"><f>UPPER(A3)</f><v>D</v>')
    assert read(text_file(calculated, "c.xlsx")) == [["a", "b  c"], ["d", "D"]]


@pytest.mark.parametrize(
    ("sheets", "languages", "message"),
    [
        ({"a": [HEADER, ["a", "b"]], "b": [HEADER, ["c", "#N/A"]]}, ("en", "de"), "sheet 'b', row 2: .* error #N/A"),
        ({"train": [HEADER], "test": [HEADER]}, ("en", "de"), "'train', 'test'"),
        ({"a": [HEADER], "b": [HEADER[::-1]]}, (None, None), "'a', 'b'.*--source-lang"),
        ({"a": [["Notes"]], "b": [HEADER, ["a", "b"]]}, ("en", "fr"), "sheet 'b'.*'English', 'German'"),
    ],
)
def test_what_is_wrong_is_named(sheets, languages, message, text_file):
    with pytest.raises(UserError, match=message):
        read(text_file(workbook(sheets), "a.xlsx"), languages)


def test_a_strict_workbook_does_not_pass_for_an_empty_one(text_file):
    usual, strict = b"schemas.openxmlformats.org/officeDocument/2006", b"purl.oclc.org/ooxml/officeDocument"
    with pytest.raises(UserError, match="Strict Open XML"):
        read(text_file(edited(workbook({"a": PAIRS}), usual, strict), "a.xlsx"))


def test_entities_in_a_workbook_are_refused(text_file):
    content = edited(workbook({"a": PAIRS}), b"<worksheet ", b'<!DOCTYPE worksheet [<!ENTITY a "aa">]><worksheet ')
    with pytest.raises(UserError, match="EntitiesForbidden"):
        read(text_file(content, "a.xlsx"))


def test_a_glossary_leaves_out_what_is_forbidden_or_untranslated(text_file, caplog):
    rows = [
        ["en", "forbidden", "fr", "forbidden", "de", "forbidden", "Status"],
        ["dog", False, "cabot", True, "Hund", False],
        ["dog", False, "chien", False, "Köter", True],
        ["cat", False, "chat", False],
        ["ball", None, "balle", None, "Kugel", None, "Deprecated"],
    ]
    glossary = Glossary.read(str(text_file(workbook({"a": rows}), "a.xlsx")), "utf-8", ("en", "de"))
    assert [term.translation for term in glossary.terms_in("dog, cat, ball", "en")] == ["Hund"]
    assert re.search(r"forbidden \(lines 3, 5\).*untranslated \(line 4\)", caplog.text)


def test_a_manifest_has_exact_times_and_shown_text(text_file):
    rows = [
        ["Audio", "Text", "Start", "End"],
        ["a.wav", (7, "000"), (1.25, "0.0"), (datetime.time(0, 1, 2, 250_000), "mm:ss")],
        ["b.wav", "typed as 1:30", (datetime.time(1, 30), "h:mm")],
    ]
    recordings = read_manifest(str(text_file(workbook({"a": rows}), "a.xlsx")), "utf-8", needs_text=True)
    assert [(recording.text, recording.start, recording.end) for recording in recordings] == [
        ("007", 1.25, 62.25),
        ("typed as 1:30", 90, None),
    ]
