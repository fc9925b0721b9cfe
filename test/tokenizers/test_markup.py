"""Whatever a model makes of a sentence, its spans come back whole, as often as they went in, and well nested."""

import collections
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from sockeye_like.core.languages import UNIT
from sockeye_like.inference.text.pipeline import in_ordinary_case
from sockeye_like.inference.text.restoring import is_intact, restored
from sockeye_like.tokenizers.markup import find_spans
from sockeye_like.tokenizers.sentences import segmented, sentence_starts, space_after

WORDS = "{name} {{x}} {0} {} ${a} %{b} %s %d %1$s %(n)s %.2f %@ $HOME `ls` https://a.org/b?c=(1)".split()
WORDS += "www.a.de/x a.b@c.de".split()
WORDS += "XK-47B 4711 v1.2.3 10.0.0.1 file_name.txt /usr/bin/env @anna #tag 0xFF &amp; X1 <code>x</code>".split()
SIGNS = ["😀", "👨‍👩‍👧", "🇩🇪", "❤️", "1️⃣", '<img src="a"/>', "<!-- note -->", "\\n"]


def sentence_of(line):
    (sentence,) = segmented(line, find_spans(line), False, None).sentences
    return sentence


@pytest.mark.parametrize(
    "span", [*WORDS, *SIGNS, "<a href=\"x>y\" b='c'>", "</b>", "<x id=1/>", "{n, plural, one {a} other {b}}"]
)
def test_each_kind_is_found_whole(span):
    for line in (f"See {span}.", f"({span}), now", f"{span}", f"请看{span}。"):
        assert [match.text for match in find_spans(line)] == [span], line


def test_ordinary_text_has_none():
    line = (
        "A 20-year-old's 2nd T-shirt, 50% off at $5 and/or 1,000.50 in the 1990s. X<y and a>b, e.g. U.S. 3D 2ND 10:30."
    )
    assert find_spans(line) == []


def test_a_users_pattern():
    assert [span.text for span in find_spans("ACME §3 or {a}§4", [r"§\d", "ACME", r"\}§"])] == ["ACME", "§3", "{a}§4"]


def by_dictionary(sentence, dictionary):
    def align(text):
        sources = UNIT.findall(sentence.masked)
        return np.array([[5.0 * (dictionary.get(source) == unit) for source in sources] for unit in UNIT.findall(text)])

    return align


@pytest.mark.parametrize(
    ("line", "translation", "expected"),
    [
        (
            "I have <b>seen</b> the <i>red dog</i>.",
            "Ich habe den roten Hund gesehen.",
            "Ich habe den <i>roten Hund</i> <b>gesehen</b>.",
        ),
        (
            "I have <b>seen the <i>dog</i></b>.",
            "Ich habe den Hund gesehen.",
            "Ich habe <b>den <i>Hund</i> gesehen</b>.",
        ),
        ("<b>I</b> have seen {x}.", "X 1 habe Ich gesehen.", "{x} habe <b>Ich</b> gesehen."),
        ("I have seen {x}.", "Ich habe Soldaten gesehen.", "Ich habe {x} gesehen."),
        ("I have {x} seen.", "Ich habe gesehen.", "Ich habe {x} gesehen."),
        ("I have {x}.", "Ich habe X1 X1 X2 {x} <b>.", "Ich habe {x}."),
        ("BOX 1 has {x}.", "BOX 1 hat X1.", "BOX 1 hat {x}."),
        ("%s have %d.", "X2 habe X1.", "%s habe %d."),
        ("I have 😀 the dog.", "Ich habe den Hund.", "Ich habe 😀 den Hund."),
        ("I have the dog 😀.", "Ich habe den Hund.", "Ich habe den Hund 😀."),
        ("I have the <b>dog</b>.", "我有狗。", "我有<b>狗</b>。"),
    ],
)
def test_spans_go_with_their_words(line, translation, expected):
    dictionary = {"I": "Ich", "have": "habe", "seen": "gesehen", "the": "den", "red": "roten", "dog": "Hund", ".": "."}
    dictionary |= {"X1": "Soldaten"} | (
        {"I": "我", "have": "有", "dog": "狗", ".": "。"} if "狗" in translation else {}
    )
    sentence = sentence_of(line)
    assert restored(sentence, translation, by_dictionary(sentence, dictionary)) == expected


def test_a_lost_span_stays_out_of_a_target_prefix():
    sentence = sentence_of("{name} sleeps.")
    align = by_dictionary(sentence, {"sleeps": "schläft", ".": "."})
    assert restored(sentence, "Heute schläft.", align).startswith("{name}")
    assert restored(sentence, "Heute schläft.", align, prefix="Heute schläft") == "Heute schläft {name}."


def test_capitals_make_no_further_placeholder():
    sentence = sentence_of("TAKE {n}.")
    assert restored(sentence, "Nimm 2x1 X1.", by_dictionary(sentence, {}), str.upper) == "NIMM 2X1 {n}."


@pytest.mark.parametrize(
    ("line", "expected"), [("UNESCO HELPS", "Unesco helps"), ("UNESCO是什么", None), ("ⒶⒷⒸⒹ", None)]
)
def test_what_counts_as_a_line_in_capitals(line, expected):
    assert in_ordinary_case(line, lambda text: re.findall(r"[A-Z]|[^A-Z ]+", text)) == expected


def test_entities_in_html():
    sentence = sentence_of("<p>The caf&eacute; has R&notes.</p>")
    assert sentence.original == sentence.masked == "The café has R&notes."
    assert [span.text for span in sentence_of("<p>a &#1; b</p>").spans] == ["&#1;"]


def random_markup(chance, depth=0):
    parts = []
    for _ in range(chance.randint(0 if depth else 1, 5)):
        name, inner = chance.choice(["b", "i", "g", "p"]), depth < 3 and chance.random() < 0.3
        plain = chance.choice([*["one", "Two", "end.", "Why?", "狗。", ","] * 8, *WORDS, *SIGNS])
        parts.append(f"<{name}>{random_markup(chance, depth + 1)}</{name}>" if inner else plain)
    return " ".join(parts)


@pytest.mark.parametrize("seed", range(8))
def test_the_guarantee_holds_whatever_the_model_does(seed):
    pytest.importorskip("sentencex")
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(100):
        line = random_markup(chance)
        parts, texts = segmented(line, find_spans(line), True, "en"), []
        for sentence in parts.sentences:
            span_texts = [span.text for span in sentence.spans]
            junk = " ".join(
                chance.choices(
                    ["eins", "zwei", ".", "狗", "X1", "X2", "X 3", "x1", "<i>", *span_texts], k=chance.randint(0, 6)
                )
            )

            def align(text, sentence=sentence):
                return numbers.exponential(2, (len(UNIT.findall(text)), len(UNIT.findall(sentence.masked)))) ** 2

            texts.append(restored(sentence, junk, align) if span_texts else "eins")
        output = parts.join(texts)
        counts = [collections.Counter(span.text for span in find_spans(text)) for text in (line, output)]
        assert counts[0] == counts[1], (line, output)
        tree, same = (ElementTree.fromstring(f"<r>{text}</r>") for text in (output, line))
        assert ancestry(tree) == ancestry(same), (line, output)
        assert len({tuple(re.findall(r"%[sd]|%\.2f", text)) for text in (line, output)}) == 1


def ancestry(element):
    return element.tag, sorted(ancestry(child) for child in element if child.tag != "code")


def test_what_counts_as_kept_by_the_model_itself():
    sentence = sentence_of("The <b>dog</b> has %s of %d.")
    outputs = [
        "Der <b>Hund</b> hat %s von %d.",
        "Der <b></b> Hund hat %s von %d.",
        "Der <b>Hund</b> hat %d von %s.",
        "Der </b>Hund<b> %s %d",
    ]
    assert [is_intact(sentence, output, ()) for output in outputs] == [True, False, False, False]


def test_sentences_and_what_lies_between_them():
    pytest.importorskip("sentencex")
    line = "<p>Mr. Li waits at www.a.de/b.c! <b>He runs.</b>  Don&#39;t<br>stop 😀</p><li>{x}</li>"
    parts = segmented(line, find_spans(line), True, "en")
    assert [sentence.masked for sentence in parts.sentences] == ["Mr. Li waits at X1!", "He runs.", "Don't", "stop"]
    assert parts.join(list("abcd")) == "<p>a <b>b</b> c<br>d 😀</p><li>{x}</li>"
    assert segmented("One is. Two is.", [], True, "en").join(["一。", "二。"]) == "一。二。"
    assert segmented("我来。你走。", [], True, "zh").join(["I come.", "You go."]) == "I come. You go."


@pytest.mark.parametrize("part", ["word <b>x</b> {a} ", "狗", "<b>", "<!--", "{}", "a%s"])
def test_an_endless_sentence_with_spans_is_cut(part):
    line = f"a {part * (30_000 // len(part))} {{b}} c"
    parts = segmented(line, find_spans(line), False, None)
    assert all(len(sentence.original) < 3100 and len(sentence.spans) <= 110 for sentence in parts.sentences)
    assert parts.join([sentence.original for sentence in parts.sentences]).replace(" ", "") == line.replace(" ", "")


def test_a_no_break_space_before_a_period():
    pytest.importorskip("sentencex")
    line = "Ask Mr. M\xa0. Mr. Li waits. He runs."
    assert sentence_starts(line, "en") == sentence_starts(line.replace("\xa0", " "), "en") != []


def test_very_many_sentences_or_flags_in_a_line():
    pytest.importorskip("sentencex")
    assert sentence_starts("Mr. Li waits. " * 2000, "en") == list(range(14, 28_000, 14))
    assert sentence_starts("狗。" * 20_000, "zh") == list(range(2, 40_000, 2))
    flags = ["🇩🇪"] * 50_000
    assert [span.text for span in find_spans("".join(flags))] == UNIT.findall("".join(flags)) == flags


def test_a_span_does_not_swallow_words():
    assert find_spans("I don`t know why he can`t come") == []
    assert [span.text for span in find_spans("@bob请明天给我打电话")] == ["@bob"]


def test_an_ellipsis_is_followed_by_a_space_only_where_a_period_would_be():
    assert [space_after("Warte…"), space_after("等等……")] == [" ", ""]


def test_a_sign_that_goes_before_a_number_does_not_split_a_placeholder():
    assert UNIT.findall("\u0604X1") == ["\u0604", "X1"]
