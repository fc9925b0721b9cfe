"""TMX, XLIFF, PO and TBX, in the manner of the tools that write them."""

import gzip
import os
import re
import threading

import pytest

import sockeye_like
from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.inference.text.translator import Translator
from sockeye_like.train import train
from test.helpers.tables import read, tmx, words

pytestmark = pytest.mark.eager


def memory(*pairs):
    """With the segments as XML."""
    content = tmx([[f"@{number}s", f"@{number}t"] for number in range(len(pairs))])
    for number, (source, target) in enumerate(pairs):
        content = content.replace(f"@{number}s", source).replace(f"@{number}t", target)
    return content


def xliff(body, languages='source-language="en-US" target-language="de"', header=""):
    return (
        '<?xml version="1.0" encoding="UTF-8"?>\n<xliff version="1.2" xmlns="urn:oasis:names:tc:xliff:document:1.2">'
        f'<file original="a" {languages}><header>{header}</header><body>\n{body}</body></file></xliff>'
    )


def unit(source, target, of_target="", of_unit="", more=""):
    target = "" if target is None else f"<target {of_target}>{target}</target>"
    return f'<trans-unit id="1" {of_unit}><source>{source}</source>{target}{more}</trans-unit>\n'


BOLD = '<bpt i="{0}" x="1">&lt;b&gt;</bpt>{1}<ept i="{0}">&lt;/b&gt;</ept>'
FONT = '<bpt i="1" x="{0}">&lt;cf size=9&gt;</bpt>{1}<ept i="1">&lt;/cf&gt;</ept>'
CODES = {
    ('Welcome to <ph x="1" type="1"/>, dear customer.', 'Willkommen bei <ph x="1" type="1"/>.'): [
        "Welcome to {1}, dear customer.",
        "Willkommen bei {1}.",
    ],
    ('You have <ph>&lt;mq:rxt val="{0}"/&gt;</ph> messages.', "Sie haben <ph>{0}</ph> Briefe."): [
        "You have {0} messages.",
        "Sie haben {0} Briefe.",
    ],
    ('door<x id="2"/>opens', 'Tür<x id="2"/>öffnet'): ["door{1}opens", "Tür{1}öffnet"],
    ("Soft<ph>&#173;</ph>ware", "Soft<ph>\\-</ph>ware"): ["Software", "Software"],
    ('<ph x="1"/> sent <ph x="2"/> to {1}', 'An {1} ging <ph x="2"/> von <ph x="1"/>'): [
        "{2} sent {3} to {1}",
        "An {1} ging {3} von {2}",
    ],
    ('<ph x="1">%1$s</ph> of <ph x="2">%2$s</ph>', 'Aus <ph x="1">%2$s</ph> <ph x="2">%1$s</ph>'): [
        "%1$s of %2$s",
        "Aus %2$s %1$s",
    ],
    (f"Click {BOLD.format(1, 'Save')} now", f"Auf {BOLD.format(7, 'Sichern')} klicken"): [
        "Click <b>Save</b> now",
        "Auf <b>Sichern</b> klicken",
    ],
    (f"un{FONT.format(3, 'safe')} <hi>doors</hi>", f"un{FONT.format(4, 'sichere')} Türen"): [
        "un<g1>safe</g1> doors",
        "un<g1>sichere</g1> Türen",
    ],
    ('a<bpt i="1">&lt;li&gt;</bpt>list<ept i="1">&lt;/li&gt;</ept>ends', "<ut>{\\b </ut>Liste<ut>}</ut>"): [
        "a list ends",
        "Liste",
    ],
    (f"Only {BOLD.format(1, 'here')}", "Nur hier"): ["Only here", "Nur hier"],
    (BOLD.format(1, "All of it."), BOLD.format(1, "Alles.")): ["All of it.", "Alles."],
    ("one<ph>&lt;br/&gt;</ph>two<ph>&amp;amp;</ph>three", 'eins<ph type="lb"/>zwei'): ["one two&three", "eins zwei"],
}


def test_inline_codes_become_placeholders_and_tags(text_file):
    assert read(text_file(memory(*CODES), "a.tmx")) == list(CODES.values())


def test_the_model_is_given_in_decoding_what_it_was_given_in_training(run, text_file, monkeypatch):
    path = text_file(memory(*CODES), "a.tmx")
    train(words(run, f"--corpus {path} --validation-corpus {path} --subword bpe --subword-vocab-size 120"))
    given, translate = [], Translator.translate

    def recording(self, requests, *arguments):
        given.append([request.text for request in requests])
        return translate(self, requests, *arguments)

    monkeypatch.setattr(Translator, "translate", recording)
    sources = [source for source, _ in read(path)]
    lines = [source.replace("All of it.", "<b>All of it.</b>") for source in sources]
    outputs = sockeye_like.load(run.folder).translate(lines, max_output_length=4, beam_size=1)
    assert given[0] == sources
    for line, output in zip(lines, map(str, outputs), strict=True):
        assert all(code in output for code in ("{0}", "{1}", "{3}", "%2$s", "<b>", "<g1>", "</g1>") if code in line)


def test_a_run_that_began_on_a_memory_without_its_codes_resumes(run, text_file):
    marked = memory(*((f"a {BOLD.format(1, word)}<ph/>c", f"{BOLD.format(1, word)} <ph>{{0}}</ph>") for word in "de"))
    for updates, content in ((1, tmx([["a d c", "d {0}"], ["a e c", "e {0}"]])), (2, marked), (3, marked)):
        path = text_file(content, "a.tmx")
        train(words(run, f"--corpus {path} --validation-corpus {path} --max-updates {updates}"))
    assert run.log.count("Resuming") == 2


def test_a_run_resumes_where_only_the_validation_text_has_codes(run, text_file):
    training, validation = text_file(memory(("a b", "B A")), "a.tmx"), text_file(memory(*CODES), "b.tmx")
    for updates in (1, 2):
        state = train(words(run, f"--corpus {training} --validation-corpus {validation} --max-updates {updates}"))
    assert state.updates == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "shift_jis"])
def test_characters_that_xml_forbids_are_cleaned_and_counted(encoding, text_file, caplog):
    content = memory(("a", "あ"), ("e&#x1E;mail Soft\x1fware", "b&#11;c"), ("&#xD83D;&#xDE00; &#65;", "d"))
    path = text_file(f'<?xml version="1.0" encoding="{encoding}"?>{content}'.encode(encoding), "a.tmx")
    assert read(path) == [["a", "あ"], ["e-mail Software", "b c"], ["😀 A", "d"]]
    assert re.search(r"\b1 \D*cleaned\D*line 3\)", caplog.text)


def test_xml_on_one_long_line_and_an_entry_past_the_limit(text_file):
    pairs = [[f"{number} {'a' * 700}\x1e", "b"] for number in range(1500)]
    content = tmx(pairs).replace("\n", "").replace("\x1e", "&#x1E;")
    assert read(text_file(content, "a.tmx")) == [[source[:-1] + "-", target] for source, target in pairs]
    with pytest.raises(UserError, match="b.tmx.*5,000,000"):
        read(text_file(tmx([["a " * 3_000_000, "b"]]), "b.tmx"))


def test_xliff_leaves_out_what_is_not_finished(text_file, caplog):
    suggestion = "<alt-trans><source>x</source><target>y</target></alt-trans><note>z</note>"
    units = [
        unit("one", "eins", 'state="final" state-qualifier="fuzzy-match"', more=suggestion),
        f"<group>{unit('two', 'zwei')}</group>",
        unit("three", None, more=suggestion),
        unit("four", "four", 'state="new"'),
        unit("five", "sechs", 'state="needs-review-translation"'),
        unit("six", "sieben", of_unit='mq:status="PreTranslated"'),
        f'<group translate="no">{unit("ACME", "ACME")}</group>',
    ]
    path = text_file(xliff("".join(units)), "a.xlf")
    assert read(path) == [["one", "eins"], ["two", "zwei"]]
    assert "2 left out as untranslated (lines 5, 6); 2 left out as fuzzy (lines 7, 8); 1 left out as not" in caplog.text
    assert read(path, ("de", "en"))[0] == read(path, ("de", None))[0] == ["eins", "one"]
    assert read(path, (None,)) == [["eins"], ["zwei"]]
    with pytest.raises(UserError, match="a.xlf.* 7 .*en-US to de"):
        read(path, ("en", "fr"))


SEGMENTS = '<g id="9"><mrk mtype="seg" mid="1">{}</mrk></g> <mrk mtype="seg" mid="2">{}</mrk>'
TRADOS = unit(
    "ignored",
    SEGMENTS.format('Hallo <mrk mtype="x-sdl-deleted">du </mrk><x id="5"/><x id="6"/>da.', "Entwurf"),
    more=f"<seg-source>{SEGMENTS}</seg-source>".format('Hi <x id="5"/><x id="6"/>there.', "Draft")
    + '<sdl:seg-defs><sdl:seg id="1" conf="Translated"/><sdl:seg id="2" conf="Draft"/></sdl:seg-defs>',
)
TAGS = '<tag-defs><tag id="5"><ph>{name}</ph></tag><tag id="6"><ph>&lt;w:br/&gt;</ph></tag></tag-defs>'
MEMOQ = '{} <bpt id="1" ctype="bold">{{}}</bpt>{}<ept id="1">{{}}</ept><ph id="2">&lt;mq:ch val="&#10;" /&gt;</ph>x'
ANGULAR = '{} <x id="INTERPOLATION" equiv-text="{{{{ name }}}}"/>'
VERSION_2 = """<xliff xmlns="urn:oasis:names:tc:xliff:document:2.0" version="2.1" srcLang="en" trgLang="de">
<file id="f"><unit id="u">
 <mtc:matches><mtc:match><source>x</source><target>y</target></mtc:match></mtc:matches>
 <originalData><data id="d1">%s</data><data id="d2">&lt;em&gt;</data></originalData>
 <segment state="final"><source>Hi <pc id="1" dataRefStart="d2"><ph id="2" dataRef="d1"/></pc>.</source>
  <target><pc id="1" dataRefStart="d2"><ph id="2" dataRef="d1"/></pc>, hallo.</target></segment>
 <ignorable><source> </source></ignorable>
 <segment><source>An <sc id="3"/>e<cp hex="001E"/>mail<ec startRef="3"/>!</source>
  <target>Ein <sc id="3"/><mrk id="m" type="term">Brief</mrk><ec startRef="3"/>!</target></segment>
 <segment state="initial"><source>Later</source><target>Later</target></segment>
</unit></file></xliff>"""


@pytest.mark.parametrize(
    ("name", "content", "pairs"),
    [
        ("a.sdlxliff", xliff(TRADOS, header=TAGS), [["Hi {name} there.", "Hallo {name} da."]]),
        (
            "a.mqxliff",
            xliff(unit(MEMOQ.format("A", "dog"), MEMOQ.format("Ein", "Hund"), of_unit='mq:status="Proofread"')),
            [["A <b>dog</b> x", "Ein <b>Hund</b> x"]],
        ),
        (
            "a.mxliff",
            xliff(unit("A {b>dog&lt;b} {2}", "Ein {b>Hund&lt;b} {2}", of_unit='m:confirmed="1"')),
            [["A <b>dog</b> {1}", "Ein <b>Hund</b> {1}"]],
        ),
        (
            "messages.xml",
            xliff(unit(ANGULAR.format("Hi"), ANGULAR.format("Hallo")), 'source-language="en"'),
            [["Hi {{ name }}", "Hallo {{ name }}"]],
        ),
        (
            "a.xliff",
            VERSION_2,
            [["Hi <em>%s</em>.", "<em>%s</em>, hallo."], ["An <g1>e-mail</g1>!", "Ein <g1>Brief</g1>!"]],
        ),
    ],
    ids=lambda value: value if len(value) < 20 and isinstance(value, str) else "",
)
def test_the_dialects_of_xliff(name, content, pairs, text_file):
    assert read(text_file(content, name)) == pairs


def test_trados_may_list_more_codes_than_one_entry_holds(text_file):
    padding = f'<tag id="7"><props>{"a" * 100_000}</props></tag>' * 60
    path = text_file(xliff(TRADOS, header=TAGS.replace("</tag-defs>", f"{padding}</tag-defs>")), "a.sdlxliff")
    assert read(path) == [["Hi {name} there.", "Hallo {name} da."]]


CATALOG = r"""# A comment
#, fuzzy
msgid ""
msgstr ""
"Language: ru\n"
"Content-Type: text/plain; charset=%s\n"
"Plural-Forms: nplurals=3; plural=(n==1 ? 0 : n>=2 && n<=4 ? 1 : 2);\n"

#: app.py:1
msgctxt "menu"
msgid "Open \"{name}\""
msgstr ""
"Открыть "
"\"{name}\""

msgid "{n} file"
msgid_plural "{n} files"
msgstr[0] "{n} файл"
msgstr[1] "{n} файла"
msgstr[2] "{n} файлов"

#, python-format, fuzzy
#| msgid "Safe"
msgid "Save"
msgstr "Сейф"

#msgid "Exit"
msgid "Quit"
msgstr ""

#~ msgid "Old"
#~ msgstr "Старый"

msgid "One\nTwo"
msgstr "Раз\nДва"
# The end
"""


@pytest.mark.parametrize("charset", ["UTF-8", "KOI8-R"])
def test_po(charset, text_file, caplog):
    path = text_file(gzip.compress((CATALOG % charset).replace("\n", "\r\n").encode(charset)), "django.po.gz")
    pairs = [
        ['Open "{name}"', 'Открыть "{name}"'],
        ["{n} file", "{n} файл"],
        ["{n} files", "{n} файлов"],
        ["One Two", "Раз Два"],
    ]
    assert read(path, ("en", "ru")) == pairs
    assert all(f"1 left out as {reason} (line" in caplog.text for reason in ("fuzzy", "untranslated", "obsolete"))
    assert read(path, ("ru", "en")) == [pair[::-1] for pair in pairs]
    with pytest.raises(UserError, match=" ru.* en .* de "):
        read(path)


def test_a_template_and_a_broken_catalog_are_refused(text_file):
    with pytest.raises(UserError, match="a.pot.* 1 .*untranslated"):
        read(text_file('msgid "a"\nmsgstr ""\n', "a.pot"))
    with pytest.raises(UserError, match="a.po.*line 3"):
        read(text_file('msgid "a"\nmsgstr "b"\nstray\n', "a.po"))


CONCEPTS = [
    {"en": {"dog": "", "hound": ""}, "de": {"Köter": "deprecated", "Wauwau": "admitted", "Hund": "preferred"}},
    {"en": {"cat": ""}, "fr": {"chat": ""}},
    {"en": {"bat": ""}, "de": {"Fledermaus": ""}},
    {"en": {"bat": ""}, "de": {"Schläger": ""}},
]
#: The root, the entry, the language's section, and a term with its status
DIALECTS = {
    "martif": (
        "martif termEntry langSet",
        '<tig><term>{}</term><termNote type="administrativeStatus">{}Term-admn-sts</termNote></tig>',
    ),
    "ntig": (
        "martif termEntry langSet",
        '<ntig><termGrp><term>{}</term><termNote type="normativeAuthorization">{}Term</termNote></termGrp></ntig>',
    ),
    "v3": ("tbx conceptEntry langSec", "<termSec><term>{}</term><min:usageStatus>{}</min:usageStatus></termSec>"),
}


def termbase(dialect):
    (root, entry, section), term = DIALECTS[dialect][0].split(), DIALECTS[dialect][1]
    entries = "".join(
        f"<{entry}><descrip type='definition'>Not forbidden</descrip>"
        + "".join(
            f'<{section} xml:lang="{code}">{"".join(term.format(*pair) for pair in terms.items())}</{section}>'
            for code, terms in concept.items()
        )
        + f"</{entry}>\n"
        for concept in CONCEPTS
    )
    return f'<!DOCTYPE {root} SYSTEM "core.dtd">\n<{root} xml:lang="en"><text><body>\n{entries}</body></text></{root}>'


@pytest.mark.parametrize("dialect", DIALECTS)
def test_tbx(dialect, text_file, caplog):
    path = text_file(termbase(dialect), "a.tbx")
    assert read(path) == [["dog", "Hund"], ["hound", "Hund"], ["bat", "Fledermaus"], ["bat", "Schläger"]]
    assert [
        term.translation for term in Glossary.read(str(path), "utf-8", ("en", "de")).terms_in("hound, cat, bat", "en")
    ] == ["Hund"]
    assert "1 left out as forbidden (line 3); 1 left out as untranslated (line 4); 2 left out as having" in caplog.text


DOCUMENTS = {
    "XLIFF": xliff(unit("a", "b")),
    "a PO catalog": CATALOG % "UTF-8",
    "TMX": tmx([["a", "b"]]),
    "TBX": termbase("v3"),
    "an RTF document": "{\\rtf1 a}",
}


@pytest.mark.parametrize("kind", DOCUMENTS)
def test_a_document_is_no_lines_of_text(kind, text_file, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[DOCUMENTS[kind]], daemon=True).start()
    for path in (pipe, text_file(DOCUMENTS[kind].encode("utf-16"), "job")):
        with pytest.raises(UserError, match=f"{path}.*{kind}"):
            list(read_plain_lines(str(path), "utf-8"))


def test_lines_that_only_resemble_a_document(text_file):
    lines = ["# Title", "<p>msgid is a keyword</p>", '{"text": "a"}']
    assert list(read_plain_lines(str(text_file("\n".join(lines), "train.po")), "utf-8")) == lines


def test_translate_and_score_refuse_a_document(run, text_file):
    from sockeye_like import score, translate

    run.train("--max-updates 1")
    path = text_file(DOCUMENTS["XLIFF"], "job.xlf")
    for main, flags in ((translate.main, f"-i {path}"), (score.main, f"-s {path} -t {path}")):
        with pytest.raises(SystemExit, match="[^0]"):
            main(f"-m {run.folder} {flags} -o {path}.out".split())
        assert not os.path.exists(f"{path}.out")
