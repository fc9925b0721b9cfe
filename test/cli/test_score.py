import math
import re

import pytest

from sockeye_like import load


@pytest.fixture
def score(command, trained, text_file):
    return lambda sources, targets, flags="": command(
        f"score -m {trained.folder} -s {text_file(sources, 's')} -t {text_file(targets, 't')} {flags}"
    )


def test_summed_scores_give_the_validation_perplexity(score, trained):
    sources, targets = ((trained.corpus / f"val.{side}").read_text() for side in ("src", "trg"))
    tokens = len(targets.split()) + targets.count("\n")
    for batches in ("", "-b 3", "--batch-type max-word -b 12"):
        total = sum(map(float, score(sources, targets, f"--length-penalty-alpha 0 -c 2 {batches}").lines))
        assert math.exp(total / tokens) == pytest.approx(trained.column("perplexity-val")[1], rel=1e-5)


def test_output_and_score_types(score):
    (cost,) = score("a\tb", "B  A").lines
    assert score("a\tb", "B  A", "--output-type pair_with_score --score-type logprob").lines == [f"-{cost}\ta b\tB A"]


def test_blank_lines_keep_their_places(score):
    blank, no_source, no_target, good = map(float, score("\n\na b\na b\n", "\nA\n\nB A\n").lines)
    assert (blank, no_source) == (0, math.inf) and good < no_target < math.inf
    assert score("\n", "\n").lines == ["0.000000"]


def test_nothing_is_cut_silently(score, trained):
    whole = score("a\n" + "a b " * 150, "A\nB A")
    assert len(whole.lines) == 2 and re.search(r"Warning: Line 2\D+source\D+300\b", whole.err)
    too_long = score("a\na", "A\n" + "B A " * 1025)
    assert too_long.lines == [whole.lines[0], "inf"] and re.search(r"Line 2\D+target\D+2050\b", too_long.err)
    cut = score("a b c", "B A", "--max-seq-len 2")
    assert re.search(r"Warning: Line 1\D+source\D+3\D+2\b", cut.err)
    assert float(*cut.lines) == pytest.approx(*load(trained.folder).score(["a b"], ["B A"]), abs=1e-6)


def test_unequal_files(score):
    result = score("a\nb\nc\n", "A\nB\n")
    assert result.out == "" and re.search(r"/s\D+3\b.*/t\D+2\b", result.error)
