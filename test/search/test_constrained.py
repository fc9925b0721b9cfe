import functools
import itertools
import math

import pytest
import torch

from sockeye_like.search.beam import Search, SearchRequest
from sockeye_like.search.constrained import constrained_search

START, END, WORDS, LIMIT = 0, 1, (2, 3, 4), 6


def log_probabilities(seed, path):
    return (2 * torch.randn(5, generator=torch.Generator().manual_seed(hash((seed, *path)) % 2**31))).log_softmax(0)


class Table:
    def __init__(self, seeds):
        self.paths = [(seed,) for seed in seeds]

    def step(self, tokens):
        self.paths = [(*path, token) for path, token in zip(self.paths, tokens.tolist(), strict=True)]
        return torch.stack([log_probabilities(path[0], path[2:]) for path in self.paths])

    def select(self, rows, widths):
        assert sum(widths) == len(rows)
        self.paths = [self.paths[row] for row in rows]


class Phrases:
    def __init__(self, required, avoided=()):
        self.required, self.avoided = required, avoided

    def lacking(self, ids):
        def has(phrase):
            return any(list(ids[start : start + len(phrase)]) == phrase for start in range(len(ids)))

        return None if any(map(has, self.avoided)) else [phrase for phrase in self.required if not has(phrase)]


CASES = [Phrases([[2, 3]]), Phrases([[4], [3, 3, 2]]), Phrases([], [[2], [3, 4]]), Phrases([[2, 2], [4]], [[4, 2]])]


def search(seed, cases, beam_size, prefix=()):
    requests = [SearchRequest(1, LIMIT, prefix, constraints=phrases) for phrases in cases]
    return constrained_search(
        Table([seed] * len(requests)),
        requests,
        Search(START, END, [START], beam_size, 2),
        torch.device("cpu"),
        lambda: None,
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("prefix", [(), (3,)])
def test_a_wide_beam_finds_what_brute_force_does(seed, prefix):
    paths = [
        path
        for length in range(LIMIT)
        for path in itertools.product(WORDS, repeat=length)
        if path[: len(prefix)] == prefix
    ]
    totals = {
        path: sum(float(log_probabilities(seed, path[:place])[token]) for place, token in enumerate((*path, END)))
        for path in paths
    }
    for phrases, found in zip(CASES, search(seed, CASES, 500, prefix), strict=True):
        best = sorted(
            (path for path in paths if phrases.lacking(path) == []), key=lambda path: -totals[path] / (len(path) + 1)
        )[:2]
        assert [tuple(hypothesis.tokens) for hypothesis in found] == best
        assert all(
            math.isclose(hypothesis.log_probability, totals[tuple(hypothesis.tokens)], abs_tol=1e-4)
            for hypothesis in found
        )


@pytest.mark.parametrize("seed", range(20))
def test_a_narrow_beam_still_meets_them(seed):
    for phrases, found in zip(CASES[:3], search(seed, CASES[:3], 3), strict=True):
        assert found and all(phrases.lacking(hypothesis.tokens) == [] for hypothesis in found)


def test_only_hypotheses_that_enter_the_beam_are_checked_however_many_phrases_there_are():
    class Counted(Phrases):
        checks = 0

        def lacking(self, ids):
            self.checks += 1
            return super().lacking(ids)

    class Wide:
        def step(self, tokens):
            return torch.randn(len(tokens), 100, generator=generator).log_softmax(1)

        def select(self, rows, widths):
            pass

    generator = torch.Generator().manual_seed(0)
    for count in (2, 20):
        phrases, steps = Counted([[token, token + 1] for token in range(2, 2 + 2 * count, 2)]), []
        request = SearchRequest(1, 3 * count, constraints=phrases)
        ((best,),) = constrained_search(
            Wide(), [request], Search(START, END, [START], 10), torch.device("cpu"), functools.partial(steps.append, 1)
        )
        assert phrases.checks <= 11 * len(steps) and phrases.lacking(best.tokens) == []


def test_idle_tokens_beyond_the_expected_length_gain_nothing():
    class Idler:
        """The phrase is costly, and the other word nearly free."""

        def step(self, tokens):
            return torch.tensor([-99, -1, -0.5, -20, -99.0]).repeat(len(tokens), 1)

        def select(self, rows, widths):
            pass

    requests = [SearchRequest(1, 30, constraints=Phrases([[3]]), expected_length=length) for length in (0, 4)]
    found = constrained_search(Idler(), requests, Search(START, END, [START], 5), torch.device("cpu"), lambda: None)
    assert [len(best.tokens) for (best,) in found] == [29, 3]


def test_what_cannot_fit_has_no_result():
    assert search(0, [Phrases([[2] * LIMIT])], 5) == [[]]
