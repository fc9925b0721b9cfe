import collections
import itertools
import math

import numpy as np
import pytest
import torch

from sockeye_like.data.corpus import Sequences
from sockeye_like.families.speech.label_ngram import estimate
from sockeye_like.losses.ctc import ctc_loss
from sockeye_like.losses.ctc_crf import CtcCrf
from sockeye_like.search.ctc import NgramOfLabels
from test.helpers.ctc_paths import frames, paths_by_text, searched

TRANSCRIPTS = [(1, 1, 2), (2, 1), (1, 1, 2), (2, 2, 1, 3, 1), (), (3,), (1, 2, 1, 1)]


def ngram_of(order, smoothed):
    ids = np.array([label for text in TRANSCRIPTS for label in text], np.int32)[:, None]
    return estimate(Sequences.from_lengths(ids, np.array(list(map(len, TRANSCRIPTS)))), 4, order, smoothed, 999)


def loss_of(ngram):
    return CtcCrf(*map(torch.from_numpy, vars(ngram).values()))


def weight(text, order, smoothed):
    """By the textbook's recursion over counts."""
    counts = collections.defaultdict(collections.Counter)
    for known in set(TRANSCRIPTS):
        for place, label in enumerate((*known, 0)):
            for start in range(place + 2):
                counts[("start", *known[:place])[start:]][label] += 1

    def probability(history, label):
        seen = counts[history]
        if not smoothed:
            return seen[label] / max(1, seen.total())
        lower = probability(history[1:], label) if history else 1 / 4
        return (seen[label] + len(seen) * lower) / (seen.total() + len(seen)) if seen else lower

    histories = [("start", *text[:place])[max(0, place + 2 - order) :] for place in range(len(text) + 1)]
    return math.prod(map(probability, histories, (*text, 0)))


def by_enumeration(logits, order, smoothed):
    """For each text: q N, and N."""
    paths = torch.tensor(list(itertools.product(range(4), repeat=len(logits))))
    texts = [tuple(label for label, _ in itertools.groupby(path) if label) for path in paths.tolist()]
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    masses = logits.softmax(1)[torch.arange(len(logits)), paths].prod(1)
    sums = masses.new_zeros(len(numbers)).index_add(0, torch.tensor([numbers[text] for text in texts]), masses)
    return {text: (weight(text, order, smoothed) * sums[number], sums[number]) for text, number in numbers.items()}


@pytest.mark.parametrize("smoothed", [True, False])
@pytest.mark.parametrize("order", [1, 2, 3, 4, 5])
def test_the_loss_and_its_gradient_by_enumeration_in_a_padded_batch(order, smoothed):
    torch.manual_seed(order)
    logits, texts, lengths = torch.randn(3, 5, 4).double().requires_grad_(), [(1, 1, 2), (), (2, 1)], [5, 2, 4]
    expected = 0
    for row, text, length in zip(logits, texts, lengths, strict=True):
        found = by_enumeration(row[:length], order, smoothed)
        weighted, mass = found[text]
        expected -= (weighted / sum(other for other, _ in found.values())).log() + 0.1 * mass.log()
    labels = torch.tensor([[*text, 3, 3, 3][:3] for text in texts])
    nll, ctc = loss_of(ngram_of(order, smoothed))(logits, torch.tensor(lengths), labels, torch.tensor([3, 0, 2]))
    assert nll > 0
    ours, theirs = ((loss.double(), *torch.autograd.grad(loss, logits)) for loss in (nll + 0.1 * ctc, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_all_texts_together_are_certain():
    scores, loss = frames(0, 3, 4), loss_of(ngram_of(3, True))
    costs = [
        loss(scores[None], torch.tensor([3]), torch.tensor([text]).long(), torch.tensor([len(text)]))[0]
        for text in paths_by_text(scores)
    ]
    assert sum(math.exp(-cost) for cost in costs) == pytest.approx(1, abs=1e-5)


def test_by_hand_and_with_all_weights_one_on_a_long_confident_recording():
    last, following = torch.arange(2), torch.arange(2).repeat(2, 1)
    given = torch.zeros(1, 2, 2), torch.tensor([2]), torch.tensor([[1]]), torch.tensor([1])
    nll, ctc = CtcCrf(last, following, torch.full((2, 2), 0.5).double())(*given)
    assert (nll + 0.1 * ctc).item() == pytest.approx(0.5396, abs=1e-4)
    given = 30 * frames(0, 2000, 2)[None], torch.tensor([2000]), torch.ones(1, 9).long(), torch.tensor([9])
    torch.testing.assert_close(CtcCrf(last, following, torch.ones(2, 2).double())(*given)[0], ctc_loss(*given))


@pytest.mark.parametrize("smoothed", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_an_unlimited_beam_finds_the_crfs_own_best(seed, smoothed):
    scores, ngram = frames(seed, 5, 4), ngram_of(3, smoothed)
    found = {text: weight(text, 3, smoothed) * sum(paths.values()) for text, paths in paths_by_text(scores).items()}
    best = max(found, key=found.get)
    labels, score = searched(scores, model=NgramOfLabels(ngram.following, ngram.probabilities, 1.0))
    assert labels == list(best) and score == pytest.approx(math.log(found[best]), abs=1e-5)
    assert all(ngram.allows(text) == (mass > 0) for text, mass in found.items())
