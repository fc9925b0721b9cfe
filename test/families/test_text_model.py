"""The translation task and the search with a model that shares nothing with ours but the protocol."""

import numpy as np
import pytest
import torch
from torch import nn

from sockeye_like import load
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.losses.options import LossOptions
from sockeye_like.search.beam import Search, SearchRequest
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.tokenizers.vocabulary import SpecialIds
from sockeye_like.train import train
from test.helpers.tiny_models import Adapter

#: Ids 0 to 3 are words here.
SPECIAL = SpecialIds(pad=6, unknown=4, start=7, end=5)
SOURCES, TARGETS = [[0], [1, 0], [2, 3, 3], [3]], [[1, 0, 0], [0], [3, 2], [2, 0, 1, 3]]


class Foreign(nn.Module):
    factor_outputs = ()

    def __init__(self):
        super().__init__()
        self.table, self.cells, self.output = nn.Embedding(8, 16), nn.GRU(16, 16), nn.Linear(16, 8, bias=False)

    def summary(self, source):
        return (self.table(source[:, :, 0]) * (source != SPECIAL.pad)).sum(1)[None]

    def forward(self, source, target):
        return (self.cells(self.table(target[:, :, 0].T), self.summary(source))[0].transpose(0, 1),)

    def cached_decoder(self):
        return lambda source: ForeignDecoding(self, self.summary(source))


class ForeignDecoding:
    def __init__(self, model, state):
        self.model, self.state = model, state

    def step(self, tokens):
        self.state = self.model.cells(self.model.table(tokens[None]), self.state)[1]
        return self.state[0]

    def select(self, rows, widths):
        self.state = self.state[:, rows]


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_model_with_other_special_ids_and_no_output_bias_trains_and_is_searched(has_adapter):
    torch.manual_seed(0)
    model, collator = Foreign(), NativeCollator(SPECIAL, SPECIAL)
    if has_adapter:
        model.output = Adapter(model.output.requires_grad_(False))
    sources, targets = ([[ids] for ids in side] for side in (SOURCES, TARGETS))
    batch = collator.batch(ParallelCorpus(Sequences.of(sources), Sequences.of(targets)), np.arange(4))
    task, optimizer = TranslationTask(model, LossOptions()), torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        task.loss(model(*task.inputs(batch, True)), batch).total.backward()
        optimizer.step()
    engine = TorchEngine([model.eval()], collator)
    search = Search(SPECIAL.start, SPECIAL.end, [SPECIAL.pad, SPECIAL.start], beam_size=3)
    found = [best for best, *_ in engine.search(sources, [SearchRequest(3, 8)] * 4, search, lambda: None)]
    assert [best.line for best in found] == targets
    scores = [best.log_probabilities for best in found]
    torch.testing.assert_close(scores, engine.log_probabilities(sources, targets), atol=1e-4, rtol=0)


MODERN = "--transformer-positional-embedding-type rotary --transformer-norm rms --transformer-key-value-heads 1"


@pytest.mark.long
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("task", ["translation", "lm"])
def test_rotary_rms_and_grouped_heads_from_the_flags_to_a_search(tracer, run, task):
    words = run.words(f"--task {task} {MODERN} --max-updates 5 --amp --amp-dtype bfloat16")
    train(words[2:4] + words[6:] if task == "lm" else words)
    assert f"traced with {tracer}" in run.log
    assert run.weights()["decoder.layers.0.self_attention.query_key_value.weight"].shape == (16 + 8 + 8, 16)
    model = load(run.folder)
    ((best,),) = model.nbest([""] if task == "lm" else ["a b c"], 1, prevent_unk=True)
    given = [[best.text]] if task == "lm" else [["a b c"], [best.text]]
    assert model.score(*given) == pytest.approx([best.score], abs=1e-4)
