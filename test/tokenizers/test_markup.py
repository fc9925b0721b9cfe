"""Whatever a model makes of a sentence, its spans come back whole, as often as they went in, and well nested."""

import collections
import random
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from sockeye_like.core.languages import UNIT
from sockeye_like.inference.text.capitals import as_continued, in_ordinary_case
from sockeye_like.inference.text.restoring import as_written, restored
from sockeye_like.tokenizers.markup import SpanKind, in_fences, parse
from sockeye_like.tokenizers.sentences import segmented, sentence_starts, space_after
from sockeye_like.tokenizers.spans import blanked, find_spans

WORDS = "{name} {{x}} {0} {} ${a} %{b} %s %d %1$s %(n)s %.2f %@ $HOME `ls` https://a.org/b?c=(1)".split()
WORDS += "www.a.de/x a.b@c.de".split()
WORDS += "XK-47B 4711 v1.2.3 10.0.0.1 file_name.txt /usr/bin/env @anna #tag 0xFF &amp; X1 <code>x</code>".split()
SIGNS = ["😀", "👨‍👩‍👧", "🇩🇪", "❤️", "1️⃣", '<img src="a"/>', "<!-- note -->", "\\n", "![](a/dog.svg)", ":rocket:"]


def sentence_of(line):
    (sentence,) = segmented(line, find_spans(line), False, None).sentences
    return sentence


@pytest.mark.parametrize(
    "span", [*WORDS, *SIGNS, "<a href=\"x>y\" b='c'>", "</b>", "<x id=1/>", "{n, plural, one {a} other {b}}"]
)
def test_each_kind_is_found_whole(span):
    for line in (f"See {span}.", f"({span}), now", f"{span}", f"请看{span}。"):
        assert [match.text for match in find_spans(line)] == [span], line


def test_a_tag_by_itself_is_no_word():
    assert [find_spans(line)[0].kind for line in ("<bold>", "Press <bold>")] == [SpanKind.OPENING, SpanKind.WORD]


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
        ("I have [[red] dog](a) seen.", "Ich habe [roten] Hund gesehen.", "Ich habe [[roten] Hund](a) gesehen."),
        ("I have [[red dog](a)] seen.", "Ich habe [roten Hund] gesehen.", "Ich habe [[roten Hund](a)] gesehen."),
        ("I have [red dog](a) [seen].", "Ich habe roten [Hund gesehen].", "Ich habe [roten](a) [Hund gesehen]."),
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


@pytest.mark.parametrize(
    ("line", "shown"),
    [
        ("It has 10<sup>3</sup> for $19<sup>99</sup> since 2019<sup>1</sup>.", ["It has X1 for X2 since X3."]),
        ("H<sub>2</sub>O is water<sup>2</sup> at <s>$20</s><b>$15</b>", ["X1 is water at X2"]),
        ("<b>5 dogs</b> are un<i>believ</i>able", ["X1 dogs are unbelievable"]),
        (
            "It is <b>$1,000.50</b> or **2.000 €** for <i>3,000 dogs</i>.",
            ["It is $1,000.50 or 2.000 € for 3,000 dogs."],
        ),
        (
            "It is <s>$1,200</s> <b>$1,100</b> for 1,000<sup>a</sup> of it <sup>12,345</sup>",
            ["It is X1 X2 for X3 of it"],
        ),
        ("Press <Enter> for <file>, not <b> or <note> this</note> <para>now", ["Press X1 for X2, not or this now"]),
        ("请看[文档](http://a.b)的**重要**部分", ["请看文档的重要部分"]),
        ("See [a] [b][the docs](http://a.b) and [this][c]", ["See [a] [b]the docs and this"]),
        ("<span>Hel</span><span>lo</span> you<img>two", ["Hello you two"]),
        ('<nav><a href="/login">Log in</a><a href="/signup">Sign up</a></nav>', ["Log in", "Sign up"]),
        ("<p><a>Log in</a> | <a>sign up</a></p>a <a>Greek</a> <a>man</a>", ["Log in", "sign up", "a Greek man"]),
        ('<p translate="no">Keep <p>it</p> so</p>Get <i class="a notranslate">Acme Cloud</i> now', ["Get X1 now"]),
        ("<P TRANSLATE=NO>It goes on in the next line", []),
        ("Use <code>a <b>b</b></code> in <pre> tags<script>if (a<b) c</script>", ["Use X1 in", "tags"]),
        ('See <a title="a > b"\nhref=x>this</a> <!-- > --> <0>now</0>', ["See this now"]),
        ("Use ``a`` or the ``b<c>`` of :py:func:`x.y`, and *name*::", ["Use X1 or the X2 of X3, and X4"]),
        ("See :ref:`the docs <a-b>` and `our site <https://a.org>`_ [#]_ too", ["See the docs and our site too"]),
        ('> - A **very *bold* move** by [a link](http://a.b/(c) "t")[^1]!', ["A very bold move by a link!"]),
        ("## So _much_ for ![a dog](a.png) in __init__", ["So much for a dog in X1"]),
        ("Give *args and **kwargs, or 2*3*4 [sic]", ["Give *args and **kwargs, or 2*3*4 [sic]"]),
        ("| One cell | Two cells |", ["One cell", "Two cells"]),
        ("Run\n```sh\nmake it\n\nso\n```\n  and wait\r\n", ["Run", "and wait"]),
        ("5&nbsp;kg are &quot;free&quot; at the caf&eacute; of R&amp;D", ["5 kg are free at the café of X1"]),
        ("Click %shere%s for the {n}th", ["Click X1 here X2 for the X3"]),
        ("1. The first item. 2. The second one.", ["1. The first item.", "2. The second one."]),
        (
            'She said: "We came home late. We saw nothing. We left at once. Nobody knew." "Stop! Now" is a film.',
            [
                'She said: "We came home late.',
                "We saw nothing.",
                "We left at once.",
                'Nobody knew."',
                '"Stop! Now" is a film.',
            ],
        ),
    ],
)
def test_what_a_model_is_shown(line, shown):
    parts = segmented(line, find_spans(line), True, "en")
    assert [sentence.masked for sentence in parts.sentences] == shown
    assert parts.join([sentence.original for sentence in parts.sentences]) == line.replace("&eacute;", "é")


def test_html_has_no_markdown_and_its_sentences_run_over_lines():
    line = "<p>A *big*\n  dog</p>\n<pre>a\n b</pre>"
    parts = segmented(line, find_spans(line, is_html=True), True, "en")
    assert [sentence.masked for sentence in parts.sentences] == ["A *big* dog"]
    assert parts.join(["x"]) == "<p>x</p>\n<pre>a\n b</pre>"


@pytest.mark.parametrize(
    "written",
    [
        ["Il dit : « Un.", "Deux.", "Trois."],
        ["Il dit : « Un. »", "Deux.", 'Trois."'],
        ["Il dit : « Un ».", "Deux.", "Trois. »"],
    ],
)
def test_a_quotation_is_closed_once_and_as_it_was_opened(written):
    parts = segmented('He says: "We came home very late. We saw nothing there. We left at once."', [], True, "en")
    assert parts.join(written) == "Il dit : « Un. Deux. Trois. »"


def test_an_attribute_is_no_quotation():
    parts = segmented('He says: "We came home very late. We saw nothing there. We left at once."', [], True, "en")
    written = ['Il dit : « <a id="x">Un</a>.', "Deux.", '<a id="y">Trois</a>.']
    assert parts.join(written) == " ".join(written) + " »"


def test_fences_and_branches():
    assert [is_code for _, is_code in in_fences(["```sh\n", "a\n", "```\n", "b\n"])] == [True, True, True, False]
    lines = ["a", " ````py", "```", "b", "````", "c ```d```", "~~~~~~", "~~~", "e"]
    assert "".join(line[-1] for line, is_code in in_fences(lines) if not is_code) == "a`~"
    line = "Of {n, plural,\n =0 {none} other {# by {x}}}"
    assert [[line[start:end] for start, end in span.branches] for span in parse(line)] == [["none", "# by {x}"]]


@pytest.mark.parametrize(
    ("line", "written", "expected"),
    [
        (
            "5&nbsp;kg of &quot;it&quot; now",
            "5 &nbsp; kg &quot; davon &quot; jetzt",
            "5&nbsp;kg &quot;davon&quot; jetzt",
        ),
        ("one\\nLine and  {x}\xa0so", "eine \\n Zeile und {x}so", "eine\\nZeile und  {x}\xa0so"),
        ("the<b> dog</b> has {x}: no", "l'<b>chien </b>a {x} : non", "l'<b> chien</b> a {x} : non"),
        ("the {x} is <b>red</b> now", "{x}是<b>红</b>的", "{x}是<b>红</b>的"),
        ("请看{x}和<b>狗</b>吧", "See {x} and <b>dogs</b> now", "See {x} and <b>dogs</b> now"),
        ("see (https://a.org) now", "siehe https://a.org-Seite", "siehe https://a.org -Seite"),
    ],
)
def test_the_spaces_around_spans_are_the_sources(line, written, expected):
    assert as_written(sentence_of(line), written) == expected


PAIRED = [("<b>", "</b>"), ("<i>", "</i>"), ("<g>", "</g>"), ("<p>", "</p>"), ("<sup>", "</sup>")]


def random_markup(chance, depth=0):
    line = ""
    for _ in range(chance.randint(0 if depth else 1, 5)):
        plain = chance.choice([*["one", "Two", "end.", "Why?", "狗。", ",", "19", "$2.50"] * 8, *WORDS, *SIGNS])
        is_element = depth < 3 and chance.random() < 0.3
        space = chance.choice([" "] * 6 + ["  ", "\xa0"] + [""] * 4 * is_element)
        line += space + (random_markup(chance, depth + 1).join(chance.choice(PAIRED)) if is_element else plain)
    return line.strip() if chance.random() < 0.8 else line + " "


def spaces_beside_words(line, span_texts):
    """For each span that stands only once, and each of its sides, the white space up to a word there."""
    for text in (text for text in span_texts if line.count(text) == 1):
        before, _, after = line.partition(text)
        for side, pattern, context in (
            ("left", r"(?:one|Two|eins|zwei)(\s*)$", before),
            ("right", r"^(\s*)(?:one|Two|eins|zwei)", after),
        ):
            if match := re.search(pattern, context):
                yield (text, side), match[1]


@pytest.mark.parametrize("seed", range(8))
def test_the_guarantee_holds_whatever_the_model_does(seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    for _ in range(100):
        line = random_markup(chance)
        parts, texts = segmented(line, find_spans(line), True, "en"), []
        for sentence in parts.sentences:
            span_texts = [span.text for span in sentence.spans]
            words = ["eins", "zwei", ".", "狗", "X1", "X2", "X 3", "x1", "<i>", *span_texts]
            junk = " ".join(chance.choices(words, k=chance.randint(0, 6)))

            def align(text, sentence=sentence):
                return numbers.exponential(2, (len(UNIT.findall(text)), len(UNIT.findall(sentence.masked)))) ** 2

            texts.append(as_written(sentence, junk) or restored(sentence, junk, align) if span_texts else "eins")
            given, written = (dict(spaces_beside_words(text, span_texts)) for text in (sentence.original, texts[-1]))
            assert all(written.get(key, space) == space for key, space in given.items() if space), (line, texts[-1])
        output = parts.join(texts)
        counts = [collections.Counter(span.text for span in parse(text)) for text in (line, output)]
        assert counts[0] == counts[1], (line, output)
        beside_tags = re.findall(r"(?<=[big]>)(?:19|\$2\.50)|(?:19|\$2\.50)(?=</?(?:[big]|sup)>)", line)
        assert collections.Counter(beside_tags) <= collections.Counter(re.findall(r"19|\$2\.50", output)), (
            line,
            output,
        )
        tree, same = (ElementTree.fromstring(f"<r>{text}</r>") for text in (output, line))
        assert ancestry(tree) == ancestry(same), (line, output)
        assert len({tuple(re.findall(r"%[sd]|%\.2f", text)) for text in (line, output)}) == 1
        assert len({(len(text) - len(text.lstrip()), len(text) - len(text.rstrip())) for text in (line, output)}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_any_jumble_of_signs_is_cut_without_loss(seed):
    chance, signs = (
        random.Random(seed),
        [*"<>/!-`*_[](){}|&;:#\\\"' \n1a", "<b>", "</b>", "<!--", "<code>", "ab ", ":ref:"],
    )
    for _ in range(500):
        line = "".join(chance.choices(signs, k=chance.randint(1, 20)))
        spans = find_spans(line, is_html=chance.random() < 0.3)
        assert all(line[span.start : span.end] == span.text and span.kind in SpanKind for span in spans)
        assert all(left.end <= right.start for left, right in zip(spans, spans[1:], strict=False)), line
        parts = segmented(line, spans, True, "en")
        pieces = zip(parts.glue, [*(sentence.original for sentence in parts.sentences), ""], strict=True)
        assert "".join(glue + text for glue, text in pieces) == line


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
    assert [as_written(sentence, output) for output in outputs] == [outputs[0], None, None, None]


def test_another_bracket_is_not_taken_for_a_links():
    assert as_written(sentence_of("Read [also [this](a)] now."), "Lies [auch dies](a)] jetzt.") is None
    assert as_written(sentence_of("Read [this](a) now."), "Lies [dies] da](a) jetzt.") is None
    assert as_written(sentence_of("Read [this](a) now."), "Lies [dies](a) jetzt.") == "Lies [dies](a) jetzt."


def test_sentences_and_what_lies_between_them():
    line = "<p>Mr. Li waits at www.a.de/b.c! <b>He runs.</b>  Don&#39;t<br>stop 😀</p><li>{x}</li>"
    parts = segmented(line, find_spans(line), True, "en")
    assert [sentence.masked for sentence in parts.sentences] == ["Mr. Li waits at X1!", "He runs.", "Don't", "stop"]
    assert parts.join(list("abcd")) == "<p>a <b>b</b>  c<br>d 😀</p><li>{x}</li>"
    assert segmented("One is. Two is.", [], True, "en").join(["一。", "二。"]) == "一。二。"
    assert segmented("我来。你走。", [], True, "zh").join(["I come.", "You go."]) == "I come. You go."


@pytest.mark.parametrize("part", ["word <b>x</b> {a} ", "狗", "<b>", "<!--", "{}", "a%s"])
def test_an_endless_sentence_with_spans_is_cut(part):
    line = f"a {part * (30_000 // len(part))} {{b}} c"
    parts = segmented(line, find_spans(line), False, None)
    assert all(len(sentence.masked) < 3100 and len(sentence.spans) <= 110 for sentence in parts.sentences)
    assert parts.join([sentence.original for sentence in parts.sentences]).replace(" ", "") == line.replace(" ", "")


def test_a_no_break_space_before_a_period():
    line = "Ask Mr. M\xa0. Mr. Li waits. He runs."
    assert sentence_starts(line, "en") == sentence_starts(line.replace("\xa0", " "), "en") != []


def test_very_many_sentences_or_flags_in_a_line():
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


@pytest.mark.parametrize(
    ("source", "translation", "language", "expected"),
    [
        ("the dog runs.", "Der Hund läuft.", "de", "der Hund läuft."),
        ("dogs run.", "Hunde laufen.", "de", "Hunde laufen."),
        ("it is in Python.", "Python est là.", "fr", "Python est là."),
        ("The dog runs.", "Le chien court.", "fr", "Le chien court."),
        ("the dog runs.", "Der Hund läuft.", None, "Der Hund läuft."),
    ],
)
def test_a_clause_begins_with_a_capital_only_if_its_word_has_one(source, translation, language, expected):
    assert as_continued(source, translation, language) == expected


def test_formulas_are_spans_and_prices_are_not():
    line = r"Let $x$ be $n \times t$ or $$a_1$$, for $5 = US$4 and $6, in $MY_DIR/$MY_FILE."
    assert [span.text for span in find_spans(line)] == ["$x$", r"$n \times t$", "$$a_1$$", "$MY_DIR", "$MY_FILE"]


@pytest.mark.parametrize("mark", ["*", "**", "_", "~~"])
@pytest.mark.parametrize("code", ["`a`", "``a``", "$a$"])
def test_emphasis_may_hold_code_alone(mark, code):
    assert [span.text for span in parse(f"Call {mark}{code}{mark} now.")] == [mark, code, mark]


@pytest.mark.parametrize(
    ("text", "is_html"),
    [
        ("<script>{code}</script>", True),
        ("<STYLE media='all'>{code}</STYLE>", True),
        ("<svg><text>{code}</text></svg>", True),
        ("<!-- {code} -->", True),
        ('<img src="{picture}">', True),
        ("![]({picture})", False),
        ("![.]({picture})", False),
        ("[picture]: <{picture}>", False),
    ],
)
def test_code_and_pictures_of_any_length_are_no_prose(text, is_html):
    line = text.format(code="run the dog;\n" * 3000, picture="data:image/png;base64," + "a+B/" * 9000) + " Cat"
    prose = blanked(line, find_spans(line, is_html=is_html))
    assert "".join(filter(str.isalnum, prose)) == "Cat"
