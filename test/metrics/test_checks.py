"""Each check catches its fault, and lets through what translators rightly do."""

import pytest

from sockeye_like.metrics.checks import faults_of, usual_ratio_of
from sockeye_like.tokenizers.terms import uses_term

LONG = "The committee met on Monday to discuss the budget."


@pytest.mark.parametrize(
    ("source", "translation", "expected"),
    [
        (LONG, "Der Ausschuss.", "omission"),
        ("Yes.", "", "omission"),
        (
            f"{LONG} Nobody agreed with the chair at all.",
            "Der Ausschuss beriet am Montag über den Haushalt.",
            "omission",
        ),
        (f"{LONG} It failed.", "Der Ausschuss beriet am Montag über den Haushalt und scheiterte.", ""),
        (LONG, "委员会周一开会讨论预算。", ""),
        ("Take 5 mg.", "Nimm 50 mg.", "number"),
        ("It is $19.99.", "Es sind 1999 $.", "number"),
        ("It is 0.125 g.", "Es sind 125 g.", "number"),
        ("Take 5 mg.", "Nimm 0,5 mg.", "number"),
        ("It has ten.", "Es hat 10.", ""),
        ("He won in 1987.", "Er gewann.", "number"),
        ("It is $1,000.50 for 2.", "Es sind 1.000,50 $ für zwei.", ""),
        ("We are 12,500.", "Nous sommes 12\u202f500.", ""),
        ("On 12/31/2020 at 3:30 pm", "Le 31.12.2020 à 15 h 30", ""),
        ("It is 1.5 million, or 25.", "是150万，或٢٥。", ""),
        ("A dog runs.", "Ein Hund Hund Hund Hund läuft.", "loop"),
        (LONG, "Er traf sich " + "und er traf sich " * 3, "loop"),
        (LONG, "Der Ausschuss " + "Unter-" * 6 + "Haushalt am Montag", "loop"),
        ("No, no, no, no!", "Nein, nein, nein, nein!", ""),
        (LONG, LONG, "copy"),
        ("New York City Hall ``for x in y``", "New York City Hall ``for x in y``", ""),
        ("Hello <b>{name}</b>", "Hallo {name}", "placeholder"),
    ],
)
def test_faults(source, translation, expected):
    assert faults_of(source, translation) == tuple(expected.split())


def test_lengths_are_judged_by_what_is_usual():
    ratio = usual_ratio_of([LONG] * 20, [LONG * 2] * 20)
    assert ratio == 2 and faults_of(LONG, LONG[:35].upper(), usual_ratio=ratio) == ("omission",)


@pytest.mark.parametrize(
    ("translation", "term", "expected"),
    [
        ("Zwei Männer", "Mann", True),
        ("les systèmes des fichiers", "système de fichier", True),
        ("im Dateisystem", "Datei", True),
        ("Bitte loggen Sie sich ein", "einloggen", True),
        ("Bitte melden Sie sich an", "einloggen", False),
        ("с большой собакой", "собака", True),
        ("这是文件系统", "文件", True),
        ("le système", "système de fichiers", False),
        ("Katze", "Kater", False),
    ],
)
def test_a_term_counts_in_any_form(translation, term, expected):
    assert uses_term(translation, term) == expected


@pytest.mark.parametrize(
    ("translation", "term", "language", "expected"),
    [
        ("Il exécute chaque fonction de rappel dans son fil.", "fil d'exécution", "fr", False),
        ("Il arrête ses fils d'exécutions.", "fil d'exécution", "fr", True),
        ("Er stellt allen seinen Kunden ein neues Gerät zur Verfügung.", "zur Verfügung stellen", "de", True),
    ],
)
def test_a_word_far_from_the_rest_of_a_term_must_be_a_form_of_its_own(translation, term, language, expected):
    assert uses_term(translation, term, language) == expected


def test_an_irregular_form_counts_where_the_language_is_known():
    assert uses_term("Er liest es.", "lesen", "de-DE") and uses_term("Ils sont là.", "être", "fra_Latn")
    assert not any(uses_term("Er liest es.", term, code) for term, code in (("lesen", "xx"), ("laufen", "de")))
