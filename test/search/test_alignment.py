import itertools

import numpy as np
import pytest

from sockeye_like.search import alignment
from sockeye_like.search.alignment import attention_spans, ctc_spans


@pytest.mark.parametrize("seed", range(3))
def test_a_band_finds_the_path_of_the_whole_table(monkeypatch, seed):
    random = np.random.default_rng(seed)
    labels = random.integers(1, 6, 150).tolist()
    path = [state for label in labels for state in [label] * random.integers(1, 3) + [0] * random.integers(1, 9)]
    scores = random.normal(0, 1, (len(path), 6)) + 6 * np.eye(6)[path]
    whole = ctc_spans(scores, labels)
    monkeypatch.setattr(alignment, "_BAND", 40)
    assert ctc_spans(scores, labels) == whole and all(path[first] for first, _ in whole[::10])


def test_a_band_reaches_the_end_of_labels_that_are_never_heard(monkeypatch):
    monkeypatch.setattr(alignment, "_BAND", 16)
    spans = ctc_spans(np.tile([0.0, -9, -9], (300, 1)), [1, 2] * 50)
    assert len(spans) == 100 and spans == sorted(spans)


@pytest.mark.parametrize("seed", range(5))
def test_time_warping_finds_the_best_cut(seed):
    scores = np.random.default_rng(seed).normal(size=(3, 8))
    cuts = [list(itertools.pairwise([0, *inner, 8])) for inner in itertools.combinations(range(1, 8), 2)]
    best = max(cuts, key=lambda cut: sum(row[a:b].sum() for row, (a, b) in zip(scores, cut, strict=True)))
    assert attention_spans(scores) == [(a, b - 1) for a, b in best]
