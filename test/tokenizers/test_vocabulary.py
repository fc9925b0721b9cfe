import collections
import random

import pytest

from sockeye_like import UserError
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary
from test.helpers.tiny_models import UNK

HEAD = '"<pad>": 0, "<unk>": 1, "<s>": 2, "</s>": 3'


def test_sockeyes_order():
    vocabulary = Vocabulary.from_counts({"a": 2, "b": 2, "c": 5, "rare": 1}, limit=0, min_count=2, multiple_of=8)
    assert vocabulary.tokens == (*RESERVED, "c", "b", "a", "<pad7>")
    assert vocabulary.banned == (0, 2, 7)


@pytest.mark.parametrize("seed", range(25))
def test_properties(seed, tmp_path):
    generator = random.Random(seed)
    words = [*RESERVED, "<pad5>", "<pad15>", '"', "\\", "é", "語", "null", *"abcdefgh"]
    counts = collections.Counter(generator.choices(words, k=60))
    limit, least, multiple = generator.choice([0, 1, 5]), generator.choice([1, 3]), generator.choice([1, 8])
    vocabulary = Vocabulary.from_counts(counts, limit, least, multiple)
    known = {word for word in words if vocabulary.encode([word]) != [UNK]}
    eligible = {word for word in counts if not word.startswith("<") and counts[word] >= least}
    assert len(vocabulary) % multiple == 0 and len(set(vocabulary.tokens)) == len(vocabulary)
    assert known <= eligible and len(known) == min(limit or len(eligible), len(eligible))
    assert all(counts[kept] >= counts[left] for kept in known for left in eligible - known)
    assert vocabulary.decode(vocabulary.encode(known)) == list(known)
    (tmp_path / "vocab").write_bytes(vocabulary.to_json())
    assert Vocabulary.read(tmp_path / "vocab").tokens == vocabulary.tokens


def test_text_never_turns_into_a_control_symbol():
    vocabulary = Vocabulary([*RESERVED, "a", "<pad5>"])
    assert vocabulary.encode("a </s> <pad> <s> <pad5>".split()) == [4, UNK, UNK, UNK, UNK]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "vocab").write_bytes(f'{{"é": 4,\r\n{HEAD}}}'.encode(encoding))
    assert Vocabulary.read(tmp_path / "vocab").tokens == (*RESERVED, "é")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"<pad>": 0, "<unk>": 1, "<s>": 2, "a": 3}', "</s>"),
        (f'{{{HEAD}, "<s>": 4}}', "'<s>'.* 2 .* 4"),
        (f'{{{HEAD}, "a": 3}}', "3 .*'</s>'.*'a'"),
        (f'{{{HEAD}, "a": 5}}', "id 4"),
        (f'{{{HEAD}, "a": "4"}}', "JSON object"),
        (f'{{{HEAD}, "a\\nb": 4}}', r"'a\\nb'"),
        ('["a"]', "JSON object"),
        ("a 12\nb 3", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
    ],
)
def test_faulty_files(tmp_path, content, message):
    (tmp_path / "vocab").write_text(content)
    with pytest.raises(UserError, match=message):
        Vocabulary.read(tmp_path / "vocab")
