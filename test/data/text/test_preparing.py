import collections
import json
import random
import re
import statistics

import numpy as np
import pytest

from sockeye_like import UserError
from sockeye_like.config.reading import settings_from
from sockeye_like.data.text.encoding import encode_rows
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import ParallelText
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.data.text.preparing import prepare_corpus
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary
from test.helpers.tiny_models import BOS, EOS


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.setattr("sockeye_like.data.text.encoding._CHUNK_CHARACTERS", 100)
    monkeypatch.setattr("sockeye_like.data.text.encoding._LINES_AT_ONCE", 3)
    monkeypatch.setattr("sockeye_like.data.text.encoding._BLOCK_TOKENS", 50)

    def prepare(sources, targets, **settings):
        for name, lines in (("source", sources), ("target", targets)):
            (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        text = ParallelText(str(tmp_path / "source"), str(tmp_path / "target"), "utf-8")
        prepare_corpus([text], settings_from(CorpusOptions, settings), tmp_path / "data")
        return PreparedCorpus.open(tmp_path / "data")

    return prepare


def as_lists(sequences):
    return [sequences.padded(np.array([row]), 0)[0, :, 0].tolist() for row in range(len(sequences))]


@pytest.mark.parametrize("seed", range(8))
def test_against_a_plain_loop(prepare, seed):
    generator = random.Random(seed)
    sides = [
        [" ".join(generator.choices([*words, "</s>"], k=generator.randint(0, 8))) for _ in range(90)]
        for words in ("abcdefghij", "fghijklmnopq")
    ]
    shared, limit = seed % 2 == 0, generator.choice([0, 6])
    prepared = prepare(*sides, shared_vocab=shared, num_words=(limit, limit), max_seq_len=(7, 6))
    counts = [collections.Counter(" ".join(sides[0] + sides[1] if shared else side).split()) for side in sides]
    pairs = [(source.split(), target.split()) for source, target in zip(*sides, strict=True)]
    kept = [pair for pair in pairs if 0 < len(pair[0]) <= 7 and 0 < len(pair[1]) <= 6]
    in_memory, same_statistics = encode_rows(zip(*sides, strict=True), prepared.tokenizers, (7, 6))
    for side, name in enumerate(("source", "target")):
        vocabulary = Vocabulary.from_counts(counts[side], limit, 1, 8)
        expected = [vocabulary.encode(pair[side]) for pair in kept]
        assert getattr(prepared.tokenizers, name).vocabulary.tokens == vocabulary.tokens
        assert as_lists(getattr(prepared.corpus, name)) == as_lists(getattr(in_memory, name)) == expected
        assert same_statistics.unknown[side] == sum(ids.count(1) for ids in expected)
    ratios = [(len(target) + 1) / (len(source) + 1) for source, target in kept]
    assert prepared.info.statistics == same_statistics
    assert same_statistics.length_ratio == pytest.approx((statistics.mean(ratios), statistics.pstdev(ratios)))


def test_padding_and_special_symbols(prepare):
    source = prepare(["a a b", "a"], ["x", "x"]).corpus.source
    assert source.padded(np.array([1, 0]), 0, last=EOS)[:, :, 0].tolist() == [[4, EOS, 0, 0], [4, 4, 5, EOS]]
    assert source.padded(np.array([1, 0]), 0, first=BOS)[:, :, 0].tolist() == [[BOS, 4, 0, 0], [BOS, 4, 4, 5]]


def test_the_corpus_is_mapped_and_not_copied(prepare):
    source = prepare(["a"], ["x"]).corpus.source
    for array in (source.ids[:], source.starts[:], source.lengths[:]):
        while not isinstance(array, np.memmap | None):
            array = array.base
        assert isinstance(array, np.memmap)


def test_more_ids_than_16_bits_hold(prepare, monkeypatch):
    monkeypatch.setattr("sockeye_like.data.text.encoding._BLOCK_TOKENS", 10_000)
    words = [f"w{number}" for number in range(70_000)]
    prepared = prepare([" ".join(words)], ["x"], max_seq_len=(70_000, 1))
    assert prepared.tokenizers.source.vocabulary.decode(as_lists(prepared.corpus.source)[0]) == words


def test_dropped_pairs_are_counted_by_reason(prepare):
    counted = prepare(["a", " ", *["a b c"] * 8], ["x"] * 10, max_seq_len=(2, 2)).info.statistics
    assert (counted.kept, counted.blank, counted.too_long) == (1, 1, 8)
    assert re.search(r"line 2\b.*--max-seq-len 2:2.*lines 3, 4, 5, 6, 7, \.\.\.", counted.summary("Data")[0])
    assert "90.0%" in counted.warnings("Data")[0]
    assert prepare(["a"] * 19 + [""], ["x"] * 20).info.statistics.warnings("Data") == []
    with pytest.raises(UserError, match="--max-seq-len"):
        prepare(["a b c"], ["x"], max_seq_len=(2, 2))


def test_given_vocabularies(prepare, tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(Vocabulary([*RESERVED, name]).to_json())
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    tokenizers = prepare(["a b"], ["x"], source_vocab=b).tokenizers
    assert (tokenizers.source.vocabulary.tokens[4:], tokenizers.target.vocabulary.tokens[4]) == (("b",), "x")
    assert prepare(["a b"], ["x"], target_vocab=a, shared_vocab=True).tokenizers.source.vocabulary.tokens[4:] == ("a",)
    with pytest.raises(UserError, match=f"{a}.*{b}.*--shared-vocab"):
        prepare(["a"], ["x"], source_vocab=a, target_vocab=b, shared_vocab=True)


@pytest.mark.parametrize("name", ["data.json", "source.ids", "target.starts", "vocab.trg.0.json"])
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_a_damaged_folder_is_refused(prepare, tmp_path, name, damage):
    prepare(["a b"], ["x"])
    path = tmp_path / "data" / name
    content = path.read_bytes()
    path.unlink()
    if damage == "cut":
        path.write_bytes(content[:-2])
    with pytest.raises(UserError, match=f"(?s){name}.*prepare_data"):
        PreparedCorpus.open(tmp_path / "data")


def test_a_newer_format_is_refused(prepare, tmp_path):
    prepare(["a"], ["x"])
    (tmp_path / "data" / "data.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        PreparedCorpus.open(tmp_path / "data")
