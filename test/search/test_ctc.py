import itertools
import math

import pytest
import torch

from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.search.alignment import ctc_spans
from sockeye_like.search.beam import Penalties, Search, SearchRequest, beam_search
from sockeye_like.search.ctc import PrefixSearch, only_the_best_path
from sockeye_like.search.joint_ctc import JointCtc
from test.helpers.ctc_paths import frames, paths_by_text, searched


def test_settling_loses_nothing_that_is_sure_and_keeps_the_chains_short():
    path = torch.randint(3, (500,), generator=torch.Generator().manual_seed(0))
    search = PrefixSearch(8, horizon=10)
    for part in (8 * torch.eye(3)[path]).log_softmax(1).split(7):
        search.advance(part)
        assert len(search.best(has_ended=False)[0]) <= 20
    runs = [next(run) for label, run in itertools.groupby(enumerate(path.tolist()), lambda entry: entry[1]) if label]
    assert [(emission.frame, emission.label) for emission in search.settled + search.best(has_ended=True)[0]] == runs


def test_greedy_search_keeps_a_letter_on_each_side_of_a_blank():
    assert searched(only_the_best_path(torch.eye(3)[[2, 2, 0, 2, 1, 1]].log_softmax(1)), 1)[0] == [2, 2, 1]


@pytest.mark.parametrize("seed", range(10))
def test_the_loss_an_unlimited_beam_and_the_alignment_by_enumeration(seed):
    scores = frames(seed)
    found = paths_by_text(scores)
    best = max(found, key=lambda text: sum(found[text].values()))
    assert searched(scores) == (list(best), pytest.approx(math.log(sum(found[best].values())), abs=1e-5))
    for text, paths in found.items():
        loss = ctc_loss(scores[None], torch.tensor([5]), torch.tensor([text]).long(), torch.tensor([len(text)]))
        assert loss.item() == pytest.approx(-math.log(sum(paths.values())), abs=1e-4)
        runs = itertools.groupby(enumerate(max(paths, key=paths.get)), key=lambda entry: entry[1])
        times = [[time for time, _ in run] for label, run in runs if label]
        assert ctc_spans(scores.numpy(), text) == [(span[0], span[-1]) for span in times]


def test_labels_that_the_frames_cannot_hold_are_impossible():
    scores = frames(0, count=2)
    assert ctc_loss(scores[None], torch.tensor([2]), torch.tensor([[1, 1]]), torch.tensor([2])) == math.inf
    assert ctc_spans(scores.numpy(), [1, 1]) is None


class Bigram:
    def __init__(self, table):
        self.table = table

    def step(self, tokens):
        return self.table[tokens].clone()

    def select(self, rows, widths):
        pass


@pytest.mark.parametrize("seed", range(6))
def test_joint_search_finds_the_best_mix_of_both_scores_in_a_padded_batch(seed):
    """Class 3 is the start and the end symbol."""
    table, lengths = frames(seed + 100, 4, 4), [5, 3]
    scores = torch.stack([frames(seed, 5, 4), frames(seed + 50, 5, 4)])
    stepper = JointCtc(Bigram(table), scores, torch.arange(5) < torch.tensor(lengths)[:, None], 0.6, end=3)
    search = Search(3, 3, [0], beam_size=200, penalties=Penalties(alpha=0))
    results = beam_search(stepper, [SearchRequest(length, 7) for length in lengths], search, torch.device("cpu"))
    for (ours,), row, length in zip(results, scores, lengths, strict=True):
        mixed = {
            text: 0.6 * math.log(sum(paths.values()))
            + 0.4 * sum(table[pair].item() for pair in itertools.pairwise((3, *text, 3)))
            for text, paths in paths_by_text(row[:length]).items()
            if 3 not in text
        }
        assert ours == (list(max(mixed, key=mixed.get)), pytest.approx(max(mixed.values()), abs=1e-4))
