"""A header is understood or refused, and a first row of text stays text."""

import pytest

from sockeye_like.core.errors import UserError
from test.helpers.tables import read

SENTENCES = [[f"The dog number {number} runs.", f"Der Hund Nummer {number} rennt."] for number in range(30)]
BODY = "".join(f"{source},{target}\n" for source, target in SENTENCES)


@pytest.mark.parametrize(
    "header",
    [
        "German sentences,English sentences",
        "Text in German,Text in English",
        "Allemand,Anglais",
        "Deutscher Text (DE),Englischer Text (EN)",
        "title_de,title_en",
        "German (reviewed by Ann),English master",
        "Translation,English",
        "Translation,Text",
        "targetText,sourceText",
        "Target (new),Source (old)",
        "Übersetzung,Ausgangstext",
        "译文,原文",
        "answer,question",
        "Target,Source\nGerman,English",
        "Exported,31 January\nBy,Ann\nde,en",
    ],
)
def test_a_header_that_puts_the_target_first(header, text_file):
    assert read(text_file(f"{header}\nHund,dog\n", "a.csv")) == [["dog", "Hund"]]


@pytest.mark.parametrize("header", ["sentence1,sentence2", "text_a,text_b", "Column 1,Column 2", "0,1"])
def test_a_header_that_only_counts_the_columns(header, text_file):
    assert read(text_file(f"{header}\ndog,Hund\n", "a.csv")) == [["dog", "Hund"]]


@pytest.mark.parametrize(
    "header",
    [
        "French sentences,English sentences",
        "German,Translation",
        "English sentences,Kundenfassung",
        "Source text,Kundenfassung",
        "Source (de),Target (fr)",
        "German draft,German final,English",
    ],
)
def test_a_header_that_is_not_clear_is_refused_with_its_columns(header, text_file):
    with pytest.raises(UserError, match=f"'{header[:6]}.* en and de.*--columns"):
        read(text_file(f"{header}\na,b\n", "a.csv"))


def test_unknown_labels_above_sentences_need_a_word_from_the_user(text_file):
    path = text_file(f"Title,\nbefore,after\n{BODY}", "a.csv")
    with pytest.raises(UserError, match="'before', 'after'.*--columns 1 2"):
        read(path)
    assert read(path, columns=["before", "after"]) == SENTENCES
    assert read(path, columns=["1", "2"]) == [["Title", ""], ["before", "after"], *SENTENCES]


@pytest.mark.parametrize(
    "first",
    [
        "Hello,Hallo",
        "No,Nein",
        "No input,Keine Eingabe",
        "English,Englisch",
        "Source,Quelle",
        "Question,Frage",
        "German shepherd,Deutscher Schäferhund",
        "French fries,Pommes frites",
        "Source code,Quellcode",
        "I speak English.,Ich spreche Deutsch.",
        "It is in order,Es ist in Ordnung",
        "IT department,IT-Abteilung",
        "Translate the text,Den Text übersetzen",
    ],
)
def test_a_file_without_a_header_keeps_its_first_row(first, text_file):
    rest = [["it", "es"], ["Yes", "Ja"], *SENTENCES]
    assert read(text_file(f"{first}\nit,es\nYes,Ja\n{BODY}", "a.csv")) == [first.split(","), *rest]


def test_languages_below_details_are_a_header_without_being_asked_for(text_file):
    assert read(text_file("By,Ann\nEnglish,German\ndog,Hund\n", "a.csv"), (None, None)) == [["dog", "Hund"]]


def test_the_headers_of_joined_files_are_followed_and_counted(text_file, caplog):
    assert read(text_file("en,de\na,b\nen,de\nc,d\nDE,EN\nf,e\n", "a.csv")) == [["a", "b"], ["c", "d"], ["e", "f"]]
    assert "header (lines 3, 5)" in caplog.text


def test_the_plainest_name_wins_and_its_rival_is_told(text_file, caplog):
    assert read(text_file("source_lang,source,target2,target,notes_en\nen,a,c,b,d\n", "a.csv")) == [["a", "b"]]
    assert [entry.levelname for entry in caplog.records if "'target2'" in entry.message] == ["WARNING"]


@pytest.mark.parametrize("count", [1, 200])
def test_rows_may_end_in_cr_alone_as_excel_for_the_mac_saves_them(count, text_file):
    content = f"en,de\n{BODY * count}".replace("\n", "\r") + '"Two\nlines",Zwei Zeilen\r'
    assert read(text_file(content, "a.csv")) == [*SENTENCES * count, ["Two lines", "Zwei Zeilen"]]
