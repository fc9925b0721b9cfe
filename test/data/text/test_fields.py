"""The further columns of a corpus: terms and conversations."""

import json
import random

import pytest

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import TextFiles
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.data.text.preparing import prepare_corpus
from sockeye_like.data.text.tokenization import with_subwords_decided
from sockeye_like.data.text.validation_checks import validation_warnings


def files_of(path, records, fields=()):
    path.write_text("".join(f"{record if isinstance(record, str) else json.dumps(record)}\n" for record in records))
    return TextFiles(CorpusOptions(corpus=(str(path),)), fields=fields)


def rows_with(folder, **columns):
    (text,) = files_of(folder / "corpus.jsonl", [{"source": "a", "target": "b", **columns}], ["terms"]).training()
    return list(text.rows())


def chat(asked, answered):
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"terms": "[a] = [b]"}, "[a] = [b]"),
        ({"terms": {"a": "b", "c": "d\ne"}}, "a = b; c = d e"),
        ({"Terms": {"a": "b"}}, "a = b"),
        ({"terms": None}, ""),
    ],
)
def test_terms_become_one_line_of_text(tmp_path, columns, expected):
    assert rows_with(tmp_path, **columns) == [("a", "b", expected)]


def test_a_list_of_terms_is_refused_with_its_line(tmp_path):
    with pytest.raises(UserError, match="line 1: .*terms.*list"):
        rows_with(tmp_path, terms=["a = b"])


def test_only_a_column_of_messages_holds_conversations(tmp_path):
    assert files_of(tmp_path / "chats.jsonl", [chat("a", "b")]).has_conversations
    assert not files_of(tmp_path / "sorting.tsv", ["[3, 1, 2]\t[1, 2, 3]", "[2, 1]\t[1, 2]"]).has_conversations


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_length_of_a_validation_answer_need_not_follow_its_question(tmp_path, is_chat):
    chance = random.Random(0)
    pairs = [("why " * chance.randint(1, 30), "so " * chance.randint(1, 30)) for _ in range(300)]
    records = [chat(*pair) if is_chat else {"source": pair[0], "target": pair[1]} for pair in pairs]
    files = files_of(tmp_path / "corpus.jsonl", records, ["messages"] if is_chat else [])
    (text,) = files.training()
    prepare_corpus([text], with_subwords_decided(files.options, [text], is_raw=False), tmp_path / "data")
    warnings = validation_warnings(text, list(text.rows()), range(1, 301), PreparedCorpus.open(tmp_path / "data"))
    assert ["correlation" in warning for warning in warnings] == ([] if is_chat else [True])
