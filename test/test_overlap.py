import itertools
import random

import pytest

from sockeye_like.overlap import length_ratio, translation_scorers

SCORERS = translation_scorers(pretokenized=True)


def test_a_perfect_and_an_empty_output():
    references = ["a b c d e", "f g h i"]
    for name, scorer in SCORERS.items():
        best, worst = (0, 100) if name == "ter" else (100, 0)
        assert (scorer(references, references), scorer(["", ""], references)) == pytest.approx((best, worst))
    assert length_ratio(["a", "a b"], references) == pytest.approx((1 / 5 + 2 / 4) / 2)


def test_rouge_clips_repeated_words():
    precision, recall = 3 / 4, 3 / 5
    assert SCORERS["rouge1"](["a a a b"], ["a a b c d"]) == pytest.approx(
        200 * precision * recall / (precision + recall)
    )
    assert SCORERS["rouge2"](["a a a b"], ["a a b c d"]) == pytest.approx(100 * 2 * 2 / (3 + 4))


@pytest.mark.parametrize("seed", range(10))
def test_rouge_l_against_brute_force(seed):
    generator = random.Random(seed)
    one, other = generator.choices("abc", k=6), generator.choices("abc", k=7)
    common = max(n for n in range(7) if set(itertools.combinations(one, n)) & set(itertools.combinations(other, n)))
    assert SCORERS["rougel"]([" ".join(one)], [" ".join(other)]) == pytest.approx(200 * common / 13)
