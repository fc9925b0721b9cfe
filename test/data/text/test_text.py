import bz2
import codecs
import gzip
import hashlib
import lzma
import os
import random

import pytest

from sockeye_like import UserError
from sockeye_like.core.errors import RunFailed
from sockeye_like.data.text.encoding import in_processes
from sockeye_like.data.text.parallel_text import Fingerprint, ParallelText
from sockeye_like.storage.lines import MAX_LINE_CHARACTERS, read_lines, split_tokens

PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@pytest.fixture
def saved(tmp_path):
    def save(content, name="some téxt"):
        (tmp_path / name).write_bytes(content)
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize("seed", range(40))
def test_lines_come_back_however_they_were_saved(saved, seed):
    generator = random.Random(seed)
    letters = "ab é\t\u00a0\r\x0b\x0c\x1c\x85\u2028語😀"
    lines = ["".join(generator.choices(letters, k=generator.choice([0, 3, 9000]))).rstrip("\r") for _ in range(8)]
    lines.append("last")
    newline, suffix = generator.choice(["\n", "\r\n"]), generator.choice(list(PACKERS))
    written, declared = generator.choice(["utf-8", "utf-8-sig", "utf-16"]), generator.choice(["utf-8", "utf-16"])
    content = (newline.join(lines) + generator.choice(["", newline])).encode(written)
    assert list(read_lines(saved(PACKERS[suffix](content), f"a téxt{suffix}"), declared)) == lines


def test_only_lf_ends_a_line(saved):
    text = ParallelText(saved(b"a\rb\nc\n", "source"), saved(b"x\ny\n", "target"), "utf-8")
    assert [(split_tokens(source), target) for source, target in text.rows()] == [(["a", "b"], "x"), (["c"], "y")]


def test_byte_order_marks_of_joined_files_are_dropped(saved):
    assert list(read_lines(saved("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")), "utf-8")) == ["a", "b"]


def test_the_splitting_rule():
    assert split_tokens(" 10\u00a0000 km\tfar  away ") == ["10", "000", "km", "far", "away"]


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (b"ok\ncaf\xe9\n", 2),
        (b"ok\n" * 9000 + b"caf\xe9", 9001),
        ("a\n".encode("utf-16-le"), 1),
        (gzip.compress(b"a"), 1),
    ],
    ids=["latin-1", "late", "utf-16", "compressed"],
)
def test_undecodable_text_names_file_line_and_flag(saved, content, line):
    with pytest.raises(UserError, match=f"some téxt, line {line}: .*--encoding"):
        list(read_lines(saved(content), "utf-8"))


LEGACY = {
    "cp1252": "un homme vêtu d’un café",
    "latin-1": "Fuß",
    "cp1251": "привет",
    "shift_jis": "犬が走る",
    "gbk": "狗在跑",
    "iso2022_jp": "犬が走る",
    "utf-16-le": "да",
    "utf-16-be": "plain",
    "cp037": "vêtu",
}


@pytest.mark.parametrize("declared", LEGACY)
@pytest.mark.parametrize("plain_lines", [0, 30_000])
@pytest.mark.parametrize("ending", ["", "\n"])
def test_each_file_is_decoded_by_itself(saved, declared, plain_lines, ending):
    lines = ["ok"] * plain_lines + ["x", LEGACY[declared]]
    for written in (declared, "utf-8", "utf-8-sig", "utf-16"):
        assert list(read_lines(saved(("\n".join(lines) + ending).encode(written)), declared)) == lines, written


@pytest.mark.parametrize(
    "text",
    ["é", "😀😀😀", "\x1b[1mé", "a" * 50_000 + "é", '<meta charset="latin1">é', "# coding: cp1252 é"],
    ids=range(6),
)
def test_utf8_is_known_however_little_shows_it(saved, text):
    assert list(read_lines(saved(text.encode()), "cp1252")) == [text]


def test_a_character_that_the_end_of_a_block_cuts(saved):
    for length in range(2**16 - 3, 2**16 + 1):
        assert list(read_lines(saved(b"a" * length + "語\nb".encode()), "cp1252")) == ["a" * length + "語", "b"]


def test_a_file_that_changes_its_encoding_is_refused(saved):
    with pytest.raises(UserError, match="line 30001: .*utf-8"):
        list(read_lines(saved("vêtu\n".encode() * 30_000 + b"caf\xe9\n"), "cp1252"))


@pytest.mark.parametrize("written", ["utf-8", "cp1252", "utf-16"])
def test_a_pipe_gives_each_line_as_it_arrives_and_is_decoded_by_itself(written):
    (reading, writing), encoder = os.pipe(), codecs.getincrementalencoder(written)()
    lines = read_lines(f"/dev/fd/{reading}", "cp1252")
    for line in ("plain", "vêtu", "café"):
        os.write(writing, encoder.encode(f"{line}\n"))
        assert next(lines) == line
    os.close(writing)
    assert list(lines) == []
    os.close(reading)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz"])
@pytest.mark.parametrize("damage", ["cut", "plain", "flipped"])
def test_damaged_archives(saved, suffix, damage):
    text = "".join(f"line {number}\n" for number in range(500)).encode()
    whole = PACKERS[suffix](text)
    content = {"cut": whole[:-20], "plain": text, "flipped": whole[:40] + bytes(8) + whole[48:]}[damage]
    with pytest.raises(UserError, match=f"text{suffix}"):
        list(read_lines(saved(content, f"text{suffix}"), "utf-8"))


def test_the_limit_on_a_line(saved):
    assert len(next(read_lines(saved(b"a" * MAX_LINE_CHARACTERS + b"\r\n"), "utf-8"))) == MAX_LINE_CHARACTERS
    with pytest.raises(UserError, match="line 2: .*1,000,000"):
        list(read_lines(saved(b"a\n" + b"a" * (MAX_LINE_CHARACTERS + 1)), "utf-8"))


@pytest.mark.parametrize(("source", "target"), [(3, 2), (2, 5), (0, 1)])
def test_unequal_files_are_never_cut_to_the_shorter(saved, source, target):
    text = ParallelText(saved(b"a\n" * source, "one"), saved(b"a\n" * target, "two"), "utf-8")
    with pytest.raises(UserError, match=rf"/one\D+{source}\b.*/two\D+{target}\b"):
        list(text.rows())


def test_the_fingerprint_follows_the_text_and_not_how_it_was_saved(saved):
    def fingerprint(source, name="source"):
        return ParallelText(saved(source, name), saved(b"x\ny\n", "target"), "utf-8").fingerprint

    assert fingerprint(b"a\nb\n") == fingerprint(gzip.compress(b"\xef\xbb\xbfa\r\nb\r\n\r\n"), "source.gz")
    assert fingerprint(b"a\nb\n") != fingerprint(b"b\na\n")


@pytest.mark.parametrize(
    "content", [b"a\rb", b"a\rb\r", b"a\rb\rc\n", b"a\rb\r\n\n", b"a\r" * MAX_LINE_CHARACTERS], ids=range(5)
)
def test_lines_that_end_in_cr_alone_are_refused_by_that_name(saved, content):
    with pytest.raises(UserError, match="some téxt.* CR .* LF"):
        list(read_lines(saved(content), "utf-8"))


@pytest.mark.parametrize("seed", range(5))
def test_the_fingerprint_is_that_of_the_whole_rows_one_by_one(saved, seed):
    generator = random.Random(seed)
    rows = [[generator.choices(["a b ", " é", " ", ""], [300, 300, 1, 1])[0] for _ in "st"] for _ in range(1000)]
    rows += [["", "x"]] * generator.choice([0, 600])
    files = (saved("".join(f"{row[side]}\n" for row in rows).encode(), str(side)) for side in (0, 1))
    whole = {number: f"{a.strip()}\n{b.strip()}\n" for number, (a, b) in enumerate(rows, 1) if a.strip() and b.strip()}
    digest = hashlib.sha256("".join(whole.values()).encode()).hexdigest()[:16]
    assert ParallelText(*files, "utf-8").fingerprint == Fingerprint(max(whole), digest)


def test_a_process_that_dies_is_not_waited_for():
    with pytest.raises(RunFailed, match="--max-processes"):
        list(in_processes(os._exit, [1], 2))
