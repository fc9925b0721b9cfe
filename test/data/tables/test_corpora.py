"""The same pairs in every format, as programs, editors and spreadsheets save them."""

import csv
import gzip
import io
import json
import os
import re
import subprocess
import sys
import threading

import pytest

from sockeye_like.core.errors import UserError
from sockeye_like.inference.text.glossary import Glossary
from sockeye_like.storage.outputs import compressed_opener
from sockeye_like.train import train
from test.helpers import runs
from test.helpers.tables import PAIRS, read, tmx, words

pytestmark = pytest.mark.eager


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(pairs, nested):
    arrow, files = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    records = [{"de": target, "en": source} for source, target in pairs]
    content = io.BytesIO()
    files.write_table(
        arrow.Table.from_pylist([{"id": 1, "translation": record} for record in records] if nested else records),
        content,
    )
    return content.getvalue()


FORMS = {
    "plain.tsv": "".join(f"{source}\t{target}\n" for source, target in PAIRS),
    "swapped.tsv": "de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS),
    "excel.txt": table([["English", "German"], *PAIRS], delimiter="\t"),
    "all quoted.tsv": table(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "excel.csv": "\ufeff" + table([["ID", "Source", "Target", "Note"], *([7, *pair, ""] for pair in PAIRS)]),
    "semicolons.CSV": table([["en-US", "de_DE"], *PAIRS], delimiter=";"),
    "roles.csv": table([["Target text", "Source text"], *(pair[::-1] for pair in PAIRS)]),
    "stated.csv": "sep=|\n" + table(PAIRS, delimiter="|"),
    "title.csv": table(
        [
            ["Our corpus", "", ""],
            ["", "", ""],
            ["", "text_en", "text_de"],
            *(["", *pair] for pair in PAIRS),
            ["", "", ""],
        ]
    ),
    "pandas.csv": table([["", "eng_Latn", "deu_Latn"], *([1, *pair] for pair in PAIRS)]),
    "line break.csv": table([[PAIRS[0][0].replace(", ", ",\n"), PAIRS[0][1]], *PAIRS[1:]]),
    "line break.tsv": table(
        [["en", "de"], [PAIRS[0][0].replace(", ", ",\n"), PAIRS[0][1]], *PAIRS[1:]], delimiter="\t"
    ),
    "flat.jsonl": json_lines({"target": target, "source": source} for source, target in PAIRS) + "\n",
    "nested.json": json_lines({"id": "1", "translation": {"de": target, "en": source}} for source, target in PAIRS),
    "no ending": json_lines({"en": source, "fr": "", "de": target} for source, target in PAIRS),
    "memory.tmx": tmx(PAIRS, head='<?xml version="1.0"?>\n<!DOCTYPE tmx SYSTEM "tmx14.dtd">'),
    "trados.xml": tmx(PAIRS, ("EN-GB", "DE"), '<?xml version="1.0" encoding="utf-16"?>').encode("utf-16"),
    "packed.tsv.gz": gzip.compress(table(PAIRS, delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_pairs(name, text_file):
    assert read(text_file(FORMS[name], name)) == PAIRS


@pytest.mark.parametrize("nested", [False, True])
def test_parquet(nested, text_file):
    assert read(text_file(parquet(PAIRS, nested), "data")) == PAIRS
    with pytest.raises(UserError, match="is damaged"):
        read(text_file(parquet(PAIRS, nested)[:-30], "cut.parquet"))


def test_zstandard(tmp_path):
    pytest.importorskip("backports.zstd" if sys.version_info < (3, 14) else "compression.zstd")
    path = tmp_path / "memory.tmx.zst"
    with compressed_opener(str(path))(path, "wb") as file:
        file.write(tmx(PAIRS).encode())
    assert path.read_bytes().startswith(b"\x28\xb5\x2f\xfd") and read(path) == PAIRS
    for damaged in (path.read_bytes()[:-9], b"plain"):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="is damaged"):
            read(path)


def test_quotes_in_plain_tsv_are_text(text_file):
    pairs = [['"Go on.', "Weiter."], ['Now."', "Jetzt."], ['"Yes"', '"Ja"']]
    assert read(text_file("".join(f"{source}\t{target}\n" for source, target in pairs), "a.tsv")) == pairs


@pytest.mark.parametrize(
    ("content", "pairs"),
    [
        ('"Stop!"\tHalt!\nGo\tGeh\n', [['"Stop!"', "Halt!"], ["Go", "Geh"]]),
        ('Go, go\tGeh\n"Stop, you!"\tHalt\n', [["Go, go", "Geh"], ['"Stop, you!"', "Halt"]]),
        ('Go\tGeh\n"Stop, you!"\tHalt\n', [["Go", "Geh"], ["Stop, you!", "Halt"]]),
        ('Go, go\tGeh\n"Stop; wait"\tHalt\n', [["Go, go", "Geh"], ["Stop; wait", "Halt"]]),
        ('Go, go; run\tGeh\n"Stop; wait"\tHalt\n', [["Go, go; run", "Geh"], ['"Stop; wait"', "Halt"]]),
        ('"Go"\t"Geh"\n"Five"\t5\n', [["Go", "Geh"], ["Five", "5"]]),
    ],
)
def test_quotes_go_only_where_a_program_would_have_added_them(content, pairs, text_file):
    assert read(text_file(content, "a.tsv")) == pairs


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t"), ("a.txt", "\t")])
def test_a_cell_of_indented_lines(name, delimiter, text_file):
    path = text_file(table([["A list", "Here:\n\tone\n\ttwo"]] * 40, delimiter=delimiter), name)
    assert read(path) == [["A list", "Here: \tone \ttwo"]] * 40


def test_choosing_columns(text_file):
    path = text_file("question,n,answer\nWho?,1,Me.\n", "a.csv")
    assert read(path, columns=["Answer", "question"]) == [["Me.", "Who?"]]
    assert read(text_file("0.9\ta\tb\n", "a.tsv"), columns=["2", "3"]) == [["a", "b"]]
    assert read(text_file(FORMS["memory.tmx"], "a.tmx"), (None, None)) == PAIRS
    assert read(text_file(FORMS["memory.tmx"], "a.tmx"), ("de", None)) == [pair[::-1] for pair in PAIRS]
    assert read(text_file('{"text": "a", "url": "b"}', "a.jsonl"), (None,)) == [["a"]]


def test_row_numbers_are_not_taken_for_indonesian_or_norwegian(text_file):
    nested = json_lines([{"id": "7", "translation": {"en": "a", "id": "b"}}])
    assert read(text_file(nested, "a.jsonl"), ("en", "id")) == [["a", "b"]]
    assert read(text_file("ID,English,Indonesian\n7,a,b\n", "a.csv"), ("en", "id")) == [["a", "b"]]
    assert read(text_file("No.,English,Norwegian\n7,a,b\n", "b.csv"), ("en", "no")) == [["a", "b"]]
    assert read(text_file("id,en\nb,a\n", "c.csv"), ("en", "id")) == [["a", "b"]]


def test_the_same_word_twice_is_no_header(text_file):
    assert read(text_file("Text,Text\na,b\n", "a.csv")) == [["Text", "Text"], ["a", "b"]]


def test_a_very_wide_table(text_file):
    assert read(text_file(f"a{',' * 300_000}b\n", "a.csv")) == [["a", "b"]]


@pytest.mark.parametrize("content", ["Term,Translation,Note\ndog,Hund,\n", "Target term,Source term\nHund,dog\n"])
def test_the_header_of_a_glossary(content, text_file):
    glossary = Glossary.read(str(text_file(content, "a.csv")), "utf-8", (None, None))
    assert [term.translation for term in glossary.terms_in("Term, Target term, dog", "en")] == ["Hund"]


@pytest.mark.parametrize(
    "content",
    [
        "source;target;forbidden\ndog;Hund;FALSCH\ndog;Köter;WAHR\n",
        "source,target,forbidden\ndog,Hund,\ndog,Köter,1.0\n",
        "English,Term_Info,German_Def,German,Term_Info\ndog,,,Hund,HalfPrefix\ndog,,,Köter,HalfPrefix;NonTerm\n",
        "English,German,French,German status,French status\ndog,Hund,cabot,,forbidden\ndog,Köter,chien,forbidden,\n",
        "en,forbidden,de,forbidden.1,fr,forbidden.2\ndog,,Hund,,cabot,True\ndog,,Köter,True,chien,\n",
    ],
)
def test_a_glossary_follows_the_status_of_its_own_languages(content, text_file):
    glossary = Glossary.read(str(text_file(content, "a.csv")), "utf-8", ("en", "de"))
    assert [term.translation for term in glossary.terms_in("dog", "en")] == ["Hund"]


def test_a_glossary_is_advised_no_flag_that_it_lacks(text_file, tmp_path):
    with pytest.raises(UserError, match="3 columns(?!.*--columns).* source"):
        Glossary.read(str(text_file("dog,Hund,noun\n", "a.csv")), "utf-8", (None, None))
    with pytest.raises(UserError, match="Is a directory"):
        Glossary.read(str(tmp_path), "utf-8", (None, None))


def test_a_unit_that_lacks_a_language_has_a_blank_side(text_file):
    content = tmx([["a", "b"], ["c", "d"]]).replace('"de-DE"><seg>d', '"fr"><seg>d')
    content = content.replace('"en-US"><seg>c', '"en-GB"><seg>c')
    assert read(text_file(content, "a.tmx")) == [["a", "b"], ["c", ""]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "a\tb\nc\td\ne\n", "line 3: 1 .* 2"),
        ("a.tsv", "en\tde\n\nc\td\te\n", "line 3: 3 columns"),
        ("a.tsv", '"en"\t"de"\n"Say \\"go\\"."\t"Los."\n', 'line 2: .*write a quote as ""'),
        ("a.csv", 'en,de\n"a\nb",c\n"d"e,f\n', "line 4: ',' expected"),
        ("a.csv", 'en,de\na,"b\nc,d\n', "line 2: unexpected end"),
        ("a.csv", "a,b,c\nd,e,f\n", "'a', 'b', 'c'.*--columns"),
        ("a.csv", "en,fr\na,b\n", "'en', 'fr'.* en and de.*--columns"),
        ("a.csv", "id,target\n1,b\n", "'id', 'target'.*--columns"),
        ("a.txt", "a b\nc d\n", r"a\.txt.*-s and -t"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "a"}\n', 'line 2: .*"de"'),
        ("a.jsonl", '{"en": "a", "de": ["b"]}\n', 'line 1: "de"'),
        ("a.jsonl", '{"en": "a", "de": "\\ud800"}\n', 'line 1: "de"'),
        ("a.json", '[\n{"en": "a", "de": "b"}\n]', "line 1: .*JSON Lines"),
        ("a.tmx", tmx(PAIRS).replace("&amp;", "&"), "line 3: not well-formed"),
        ("a.tmx", tmx(PAIRS)[:-9], "not well-formed"),
        ("a.tmx", '<!DOCTYPE tmx [<!ENTITY a "aa">]><tmx/>', "&a; .* never expanded"),
        ("a.tmx", '<!DOCTYPE tmx [<!ENTITY a SYSTEM "secret.txt">]><tmx>&a;</tmx>', "never expanded"),
        ("a.tmx", '<!DOCTYPE tmx SYSTEM "own.dtd"><tmx>&a;</tmx>', "never expanded"),
        ("a.tmx", "<xliff/>", "<xliff>.*<tmx>"),
        ("a.xml", "<mtf><term>a, b</term></mtf>", "XML, but not TMX"),
        ("a.po", 'msgid "a"\nmsgstr "Say \\"go\\" now\n', "line 2: the closing quote"),
        ("a.xlsx", "PK\x03\x04", r"a\.xlsx.*damaged"),
        ("a.docx", "PK\x03\x04", r"a\.docx.*office"),
    ],
)
def test_what_is_wrong_is_named(name, content, message, text_file):
    with pytest.raises(UserError, match=message):
        read(text_file(content, name))


def test_keys_have_no_order_that_could_settle_the_direction(text_file):
    with pytest.raises(UserError, match="--source-lang and --target-lang"):
        read(text_file(FORMS["nested.json"], "a.jsonl"), (None, None))


def pairs_of(folder, part):
    return list(zip(*((folder / f"{part}.{side}").read_text().splitlines() for side in ("src", "trg")), strict=True))


def test_every_format_and_a_pipe_give_the_same_model(run, text_file, tmp_path):
    run.train("--max-updates 3")
    pairs, validation = pairs_of(run.corpus, "train"), text_file(tmx(pairs_of(run.corpus, "val")), "val.tmx")
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[table([["en", "de"], *pairs])], daemon=True).start()
    for path in (tmp_path / "pipe", text_file(tmx(pairs), "a.tmx"), text_file(parquet(pairs, True), "a.parquet")):
        other = run.beside(f"from {path.name}")
        train(words(other, f"--corpus {path} --validation-corpus {validation}"))
        runs.assert_same_run(run, other)


@pytest.mark.long
def test_workers_share_the_pipes_of_a_shell(run):
    run.train("--max-updates 2 --update-interval 2")
    other, files = run.beside("piped"), [run.corpus / name for name in ("train.src", "train.trg", "val.src", "val.trg")]
    text = "-s <(cat {}) -t <(cat {}) -vs <(cat {}) -vt {}".format(*files)
    launch = f"{sys.executable} -m torch.distributed.run --standalone --nproc_per_node 2 -m sockeye_like.train"
    done = subprocess.run(
        ["bash", "-c", f"{launch} {text} {run.usual_flags} --max-updates 2 -o {other.folder}"], capture_output=True
    )
    assert done.returncode == 0, done.stderr
    runs.assert_close_run(run, other)


@pytest.mark.parametrize("name", ["plain.tsv", "excel.txt", "excel.csv", "no ending", "memory.tmx", "trados.xml"])
def test_a_corpus_given_as_plain_text_is_recognized(name, run, text_file):
    path = text_file(FORMS[name], name)
    with pytest.raises(UserError, match=f"{name}.*--corpus"):
        run.train(f"-s '{path}' -t '{path}' --dry-run")


def test_the_log_names_lines_as_the_file_has_them(run, text_file):
    corpus = text_file('Title,\nen,de\n"a\nb",A B\nc,\nd,D\nd,D\n', "a.csv")
    train(words(run, f"--corpus {corpus} --validation-corpus {corpus}"))
    assert len(re.findall(r"\b1 \D*blank\D*line 5\)", run.log)) >= 2
    assert re.search(r"\b1 \D*repeat\D*line 7\)", run.log)


def test_a_header_with_a_language_that_is_unknown_is_not_taken_for_a_pair(text_file):
    with pytest.raises(UserError, match="'Pirahã', 'English'"):
        read(text_file("Pirahã,English\na,b\n", "a.csv"), ("en", "myp"))
    assert read(text_file("Marathi,English\na,b\n", "a.csv"), ("en", "mar_Deva")) == [["b", "a"]]


def test_two_variants_in_one_unit_need_a_choice(text_file):
    path = text_file(tmx([["dog", "狗", "犬"]], ("en", "zh-CN", "zh-TW")), "a.tmx")
    with pytest.raises(UserError, match="'zh-tw', 'zh-cn'"):
        read(path, ("en", "zh"))
    assert read(path, ("en", "zh-CN")) == [["dog", "狗"]]
