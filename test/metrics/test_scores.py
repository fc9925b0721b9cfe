import itertools
import random
import tracemalloc

import numpy as np
import pytest
import sacrebleu

from sockeye_like.core.metric_names import CORPUS_METRICS
from sockeye_like.metrics import ter
from sockeye_like.metrics.scores import confidence_interval, length_ratio, paired_p_value
from sockeye_like.metrics.table import corpus_metric

METRICS = {name: corpus_metric(name, "13a") for name in CORPUS_METRICS if name != "isometric-lc"}


def sentences(seed, count=12):
    generator = random.Random(seed)
    return [" ".join(generator.choices(["a", "bb", "c,"], k=generator.randint(3, 9))) for _ in range(count)]


def test_a_perfect_and_an_empty_output():
    references = ["a b c d e", "f g h i"]
    for name, metric in METRICS.items():
        best, worst = (0, 100) if name in ("ter", "wer", "cer") else (100, 0)
        assert (metric(references, references), metric(["", ""], references)) == pytest.approx((best, worst))
    assert length_ratio(["a", "a b"], references) == pytest.approx((1 / 5 + 2 / 4) / 2)


@pytest.mark.parametrize("name", ["bleu", "chrf", "ter"])
def test_against_sacrebleu_with_two_references(name):
    hypotheses, *references = map(sentences, range(3))
    expected = getattr(sacrebleu, f"corpus_{name}")(hypotheses, references).score
    assert METRICS[name].score(METRICS[name].counts(hypotheses, references).sum(0)) == pytest.approx(expected)
    assert "nrefs:2" in str(METRICS[name].signature())


def edited(seed, length, vocabulary, edits):
    """An output with moved, lost and added blocks, and its reference."""
    generator, words = random.Random(seed), list(map(str, range(vocabulary)))
    output = list(reference := generator.choices(words, k=length))
    for _ in range(edits):
        start, size = generator.randrange(len(output) + 1), generator.randint(1, 12)
        block, output[start : start + size] = output[start : start + size], []
        place = generator.randrange(len(output) + 1)
        output[place:place] = generator.choice([block, block, [], generator.choices(words, k=3)])
    return " ".join(output), " ".join(reference)


def test_ter_has_sacrebleus_counts_also_where_its_search_is_cut_short():
    pairs = [edited(seed, 3 + seed % 20, (3, 8, 100)[seed % 3], 2) for seed in range(60)]
    pairs += [edited(seed, 70, 500, 2) for seed in range(3)]
    words = [f"w{number}" for number in range(130)]
    line = " ".join(words)
    # Matches outside the band, a band that is widened, too many shifts to try, and empty lines
    pairs += [(" ".join(words[:6] + words[70:90]), " ".join(words[30:70] + words[:6])), ("w9 w120", line)]
    pairs += [(" ".join(words[14:28] + words[:14]), " ".join(words[:28])), (line, "w9 w120")]
    pairs += [("a " * 12 + "b " * 12, "b " * 12 + "a " * 12), ("", line), (line, ""), ("", "")]
    for output, reference in pairs:
        expected = sacrebleu.sentence_ter(output, [reference])
        assert METRICS["ter"].counts([output], [[reference]]).tolist() == [[expected.num_edits, expected.ref_length]]


def test_ters_work_and_memory_grow_no_faster_than_the_line(monkeypatch):
    next_row, cells, peaks = ter._Matrix._next_row, [], []

    def counted(*arguments):
        cells[-1] += len(row := next_row(*arguments))
        return row

    monkeypatch.setattr(ter._Matrix, "_next_row", counted)
    for length in (100, 1000):
        words = [f"w{number}" for number in range(length)]
        cells.append(0)
        tracemalloc.start()
        assert ter.count_edits([*words[3:8], *words[:3], *words[8:]], words) == 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert cells[1] < 12 * cells[0] and peaks[1] < 15 * peaks[0]


def test_error_rates():
    assert METRICS["wer"](["a x c d", "e", "f"], ["a b\tc", "e", ""]) == pytest.approx(100 * 3 / 4)
    assert METRICS["cer"](["kitten"], ["sitting"]) == pytest.approx(100 * 3 / 7)
    assert METRICS["wer"].counts(["a b"], [["x y z"], ["a"]]).tolist() == [[1, 1]]


def test_rouge_clips_repeated_words():
    precision, recall = 3 / 4, 3 / 5
    assert METRICS["rouge1"](["a a a b"], ["a a b c d"]) == pytest.approx(
        200 * precision * recall / (precision + recall)
    )
    assert METRICS["rouge2"](["a a a b"], ["a a b c d"]) == pytest.approx(100 * 2 * 2 / (3 + 4))


@pytest.mark.parametrize("seed", range(10))
def test_rouge_l_against_brute_force(seed):
    generator = random.Random(seed)
    output, other = generator.choices("abc", k=6), generator.choices("abc", k=7)
    common = max(n for n in range(7) if set(itertools.combinations(output, n)) & set(itertools.combinations(other, n)))
    assert METRICS["rougel"]([" ".join(output)], [" ".join(other)]) == pytest.approx(200 * common / 13)


@pytest.mark.parametrize("name", ["bleu", "wer"])
def test_the_p_value_against_all_possible_swaps(name):
    metric = METRICS[name]
    baseline, other = (metric.counts(sentences(seed, 8), [sentences(0, 8)]) for seed in (1, 2))
    gaps = [
        abs(metric.score(np.where(swap, other, baseline).sum(0)) - metric.score(np.where(swap, baseline, other).sum(0)))
        for swap in np.array(list(itertools.product([False, True], repeat=8)))[:, :, None]
    ]
    assert paired_p_value(metric, baseline, other) == pytest.approx(np.mean(np.array(gaps) >= gaps[0] - 1e-9), abs=0.02)
    assert paired_p_value(metric, baseline, baseline) == 1


def test_the_confidence_interval_of_a_mean_against_the_normal_approximation():
    errors = np.random.default_rng(0).integers(0, 2, 400)
    half = 196 * errors.std() / 20
    interval = confidence_interval(METRICS["wer"], np.column_stack((errors, np.ones(400))))
    assert interval == pytest.approx((100 * errors.mean() - half, 100 * errors.mean() + half), abs=0.6)
