import itertools

import pytest
import torch

from sockeye_like.families.asr.model import Predictor
from sockeye_like.losses.transducer import transducer_losses
from sockeye_like.search import transducer
from sockeye_like.search.transducer import transducer_search

START = 3


class Model:
    def __init__(self, seed, context, blank_bias=0):
        torch.manual_seed(seed)
        self.predictor, self.output = Predictor(4, 6, 2, context, (0, 0)).eval(), torch.nn.Linear(6, 3)
        self.output.weight.detach().mul_(4)
        self.output.bias.detach()[0] += blank_bias

    def joint(self, frames, predicted):
        return self.output((frames + predicted).tanh()).log_softmax(-1)

    def predict(self, labels, memory):
        states, memory = self.predictor.advance(labels[:, None, None], memory)
        return states[:, 0], memory

    def search(self, states, lengths, beam_size):
        return transducer_search(states, torch.tensor(lengths), self.joint, self.predict, START, beam_size)

    def log_probability(self, frames, labels):
        tokens, sizes = torch.tensor([[START, *labels]]), torch.tensor([[len(frames)], [len(labels)]])
        predicted = self.predictor(tokens[..., None])
        return -transducer_losses(frames[None], sizes[0], predicted, tokens[:, 1:], sizes[1], self.output).item()


@pytest.mark.parametrize("context", [0, 1, 2])
@torch.no_grad()
def test_a_wide_beam_finds_the_likeliest_text_with_the_score_of_the_loss(context):
    model, states, lengths = Model(context, context, 1), 2 * torch.randn(6, 3, 6), [3, 2, 3, 1, 3, 2]
    texts = [labels for count in range(6) for labels in itertools.product((1, 2), repeat=count)]
    paths = model.search(states, lengths, 200)
    for path, frames, length in zip(paths, states, lengths, strict=True):
        score, labels = max((model.log_probability(frames[:length], labels), labels) for labels in texts)
        assert (path.labels, path.log_probability) == (list(labels), pytest.approx(score, abs=1e-4))
    assert any(path.labels for path in paths)


@pytest.mark.parametrize("seed", range(4))
@torch.no_grad()
def test_a_beam_of_one_is_greedy_and_the_batch_changes_nothing(seed):
    model, states, lengths = Model(seed, seed % 3), 2 * torch.randn(3, 9, 6), [9, 4, 7]
    for path, frames, length in zip(model.search(states, lengths, 1), states, lengths, strict=True):
        labels, times = [], []
        for time, frame in enumerate(frames[:length]):
            for _ in range(transducer.MOST_LABELS_A_FRAME):
                predicted = model.predictor(torch.tensor([[START, *labels]])[..., None])[0, -1]
                if not (label := int(model.joint(frame, predicted).argmax())):
                    break
                labels, times = [*labels, label], [*times, time]
        assert (path.labels, path.frames) == (labels, times)
    alone = [model.search(row[None, :length], [length], 3)[0] for row, length in zip(states, lengths, strict=True)]
    assert [path[1:3] for path in model.search(states, lengths, 3)] == [path[1:3] for path in alone]


@pytest.mark.parametrize("beam_size", [1, 3])
def test_every_search_ends_where_the_blank_is_never_likely(beam_size):
    model = Model(0, 1)
    model.joint = lambda _, predicted: torch.tensor([-50.0, 0.0, -9.0]).expand(*predicted.shape[:2], 3)
    with torch.no_grad():
        (path,) = model.search(torch.zeros(1, 4, 6), [4], beam_size)
    assert 0 < len(path.labels) <= 4 * transducer.MOST_LABELS_A_FRAME and path.log_probability > -250
