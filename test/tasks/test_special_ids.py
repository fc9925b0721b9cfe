"""Nothing but the tokenizer knows the special ids. A model whose vocabulary has them elsewhere is the same model."""

import json

import pytest
import torch

from sockeye_like import UserError, load
from sockeye_like.tokenizers.vocabulary import SpecialIds, Vocabulary
from test.helpers.runs import NO_DROPOUT

FLAGS = f"{NO_DROPOUT} --optimizer sgd --initial-learning-rate 0.3 --max-updates 10 --decode-and-evaluate 5"
TABLES = ("source_embedding.weight", "target_embedding.weight", "output.weight", "output.bias")


def reversed_rows(weights):
    return {name: tensor.flip(0) if name in TABLES else tensor for name, tensor in weights.items()}


def test_a_reversed_vocabulary_trains_searches_and_scores_alike(run, tmp_path):
    flags = f"{FLAGS} --pad-vocab-to-multiple-of 1"
    run.train(flags)
    tokens = list(json.loads((run.folder / "vocab.src.0.json").read_text()))[::-1]
    (tmp_path / "vocab").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    torch.save(reversed_rows(run.weights("params.00000")), tmp_path / "start")
    (other := run.beside("reversed")).train(f"{flags} --source-vocab {tmp_path}/vocab -p {tmp_path}/start")
    torch.testing.assert_close(reversed_rows(other.weights()), run.weights(), rtol=1e-4, atol=1e-5)
    assert other.column("chrf-val") == pytest.approx(run.column("chrf-val"))
    sources, targets = ["a b c d", "e", "f unseen"], ["B C D A", "E", "unseen F"]
    usual = load(run.folder)
    for engine in ("torch", "ctranslate2"):
        model = load(other.folder, engine=engine)
        assert model.translate(sources, beam_size=1) == usual.translate(sources, beam_size=1)
        assert model.score(sources, targets) == pytest.approx(usual.score(sources, targets), abs=1e-3)


def test_ids_may_coincide():
    """As in GPT-2, where one symbol is all four."""
    vocabulary = Vocabulary(["a", "<|end|>"], SpecialIds(1, 1, 1, 1))
    assert vocabulary.banned == () and vocabulary.encode(["a", "b"]) == [0, 1]


def test_a_factors_vocabulary_must_agree_with_the_words(run, text_file):
    vocabulary = text_file('{"<unk>": 0, "<pad>": 1, "<s>": 2, "</s>": 3}')
    with pytest.raises(UserError, match="factor.*<pad> <unk> <s> </s>"):
        run.train(f"-sf {run.corpus}/train.src -vsf {run.corpus}/val.src --source-factor-vocabs {vocabulary}")
