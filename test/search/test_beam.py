import collections
import itertools
import math

import pytest
import torch

from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.search.beam import Hypothesis, Penalties, Sampling, Search, SearchRequest, likeliest
from test.helpers.tiny_models import BOS, EOS, PAD, SPECIAL, UNK, next_token, tiny_model

WORDS = [UNK, 4, 5]
SOURCES, LIMITS = [[4, 5, 4], [5], [5, 5]], [5, 3, 4]
PENALTIES = [Penalties(), Penalties(alpha=0), Penalties(alpha=2, beta=5), Penalties(brevity_weight=2, length_ratio=1.5)]


def engine_of(*seeds, mode="linear"):
    return TorchEngine(
        [tiny_model(seed, vocabulary=6, weight_tying_type="none").eval() for seed in seeds],
        NativeCollator(SPECIAL, SPECIAL),
        mode,
    )


def search(engine, sources, limits, prefix=(), steps=None, **settings):
    requests = [
        SearchRequest(len(ids) + 1, limit, prefix, str(row))
        for row, (ids, limit) in enumerate(zip(sources, limits, strict=True))
    ]
    at_each_step = (lambda: None) if steps is None else (lambda: steps.append(1))
    found = engine.search([[ids] for ids in sources], requests, Search(BOS, EOS, [PAD, BOS], **settings), at_each_step)
    return [
        [Hypothesis(*hypothesis.line, *hypothesis.log_probabilities) for hypothesis in hypotheses]
        for hypotheses in found
    ]


def everything(engine, source, limit, prefix=()):
    """Each possible output with its log-probability, by the full forward pass."""
    tails = (tail for length in range(limit - len(prefix)) for tail in itertools.product(WORDS, repeat=length))
    outputs = [[*prefix, *tail] for tail in tails]
    values = engine.log_probabilities([[source]] * len(outputs), [[output] for output in outputs])
    return [(output, value) for output, (value,) in zip(outputs, values, strict=True)]


@pytest.mark.parametrize("penalties", PENALTIES)
@pytest.mark.parametrize(("seeds", "nbest", "prefix"), [((0,), 1, ()), ((1,), 7, ()), ((2,), 3, (5,)), ((3, 4), 2, ())])
def test_a_wide_beam_equals_exhaustive_search(penalties, seeds, nbest, prefix):
    engine = engine_of(*seeds)
    found = search(engine, SOURCES, LIMITS, prefix, beam_size=200, nbest=nbest, penalties=penalties)
    for source, limit, hypotheses in zip(SOURCES, LIMITS, found, strict=True):

        def cost(pair, source=source):
            length = len(pair[0]) + 1
            brevity = penalties.brevity_weight * min(0, 1 - penalties.length_ratio * (len(source) + 1) / length)
            return -pair[1] / ((penalties.beta + length) / (penalties.beta + 1)) ** penalties.alpha - brevity

        expected = sorted(everything(engine, source, limit, prefix), key=cost)[:nbest]
        assert [hypothesis.tokens for hypothesis in hypotheses] == [tokens for tokens, _ in expected]
        assert [hypothesis.log_probability for hypothesis in hypotheses] == pytest.approx(
            [value for _, value in expected], abs=1e-4
        )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("beam_size", [1, 2, 4])
def test_a_narrow_beam_equals_a_plain_one_without_cache_or_early_stop(seed, beam_size):
    engine, limits = engine_of(seed), [9, 4, 7]
    for source, limit, found in zip(SOURCES, limits, search(engine, SOURCES, limits, beam_size=beam_size), strict=True):
        beam, ended = [(0.0, [])], []
        while beam:
            candidates = [
                (total + math.log(next_token(engine.models[0], source, tokens)[token]), [*tokens, token])
                for total, tokens in beam
                for token in ([EOS] if len(tokens) + 1 == limit else [EOS, *WORDS])
            ]
            kept = sorted(candidates, reverse=True)[: beam_size - len(ended)]
            ended += [candidate for candidate in kept if candidate[1][-1] == EOS]
            beam = [candidate for candidate in kept if candidate[1][-1] != EOS]
        assert [*found[0].tokens, EOS] == max(ended, key=lambda candidate: candidate[0] / len(candidate[1]))[1]


def test_it_stops_when_no_open_hypothesis_can_win():
    engine, steps = engine_of(0), []
    engine.models[0].output.bias.data[EOS] = 20
    assert search(engine, [[4]], [40], steps=steps, beam_size=5)[0][0].tokens == []
    assert len(steps) == 1


def test_stopping_at_the_first_that_ends():
    engine, penalties = engine_of(1), Penalties(alpha=3)
    first, best = (search(engine, [[4]], [5], beam_size=200, stop_at_first=on, penalties=penalties) for on in (1, 0))
    assert first[0][0].tokens == [] != best[0][0].tokens


@pytest.mark.parametrize("mode", ["linear", "log_linear"])
def test_ensembles(mode):
    engine = engine_of(0, 1, mode=mode)
    first, two = (next_token(model, [4], []) for model in engine.models)
    mixed = first + two if mode == "linear" else (first * two).sqrt()
    assert engine.log_probabilities([[[4]]], [[[]]])[0] == [pytest.approx(math.log(mixed[EOS] / mixed.sum()), abs=1e-5)]


def test_samples_follow_the_models_distribution():
    engine = engine_of(0)
    engine.models[0].output.bias.data[[PAD, BOS]] = -30
    found = search(engine, [[4, 5]] * 10, [8] * 10, beam_size=400, nbest=400, sampling=Sampling())
    samples = list(itertools.chain(*found))
    counts = collections.Counter(tuple(sample.tokens) for sample in samples)
    scores = {tuple(sample.tokens): sample.log_probability for sample in samples}
    assert len(samples) == 4000
    for tokens, value in everything(engine, [4, 5], 3):
        assert counts[tuple(tokens)] / 4000 == pytest.approx(math.exp(value), abs=0.025)
        assert scores.get(tuple(tokens), value) == pytest.approx(value, abs=1e-4)


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 0, 4, 2, 3]),
        (Sampling(top_n=2), [0, 0, 4, 0, 3]),
        (Sampling(top_p=0.75), [0, 0, 4, 2, 3]),
        (Sampling(epsilon=0.15), [0, 0, 4, 2, 3]),
        (Sampling(epsilon=0.5), [0, 0, 1, 0, 0]),
        (Sampling(top_p=0.01), [0, 0, 1, 0, 0]),
        (Sampling(temperature=0.5), [1, 0, 16, 4, 9]),
        (Sampling(top_n=3, temperature=0.5, top_p=0.8), [0, 0, 16, 0, 9]),
    ],
)
def test_drawing(sampling, weights):
    log_probabilities = torch.tensor([[0.1, 0, 0.4, 0.2, 0.3]]).log()
    values, tokens = sampling.draw(log_probabilities, torch.arange(1000, dtype=torch.float64)[None] / 1000)
    shares = (tokens[0].bincount(minlength=5) / 1000).tolist()
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.002)
    assert torch.equal(values[0], log_probabilities[0, tokens[0]]) and values.isfinite().all()


@pytest.mark.parametrize("columns", [3, 1024, 1031, 9712, 8000])
@pytest.mark.parametrize("count", [1, 5, 300])
def test_likeliest_equals_topk(columns, count):
    torch.manual_seed(0)
    rows = torch.randn(7, columns, dtype=torch.float64)
    torch.testing.assert_close(tuple(likeliest(rows, count)), tuple(rows.topk(min(count, columns))))
