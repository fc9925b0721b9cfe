"""Made-up languages, whose words translate one to one with some noise."""

import json
import random

import numpy as np
import pytest

from sockeye_like.data.text.misalignment import AlignmentJudge
from sockeye_like.data.text.word_alignment import WordAligner
from test.helpers import runs


def corpus(count, share, seed=0):
    """The pairs, and the places of those that have the target of no source."""
    chance, weights = random.Random(seed), [1 / rank for rank in range(1, 400)]

    def target_of(words):
        return " ".join(f"t{word if chance.random() < 0.8 else chance.randrange(399)}" for word in words)

    lines = [chance.choices(range(399), weights, k=chance.randint(6, 10)) for _ in range(count + 1)]
    wrong = set(chance.sample(range(count), int(share * count)))
    sources = (" ".join(f"s{word}" for word in words) for words in lines[:-1])
    return [(source, target_of(lines[place + (place in wrong)])) for place, source in enumerate(sources)], wrong


@pytest.mark.parametrize(("share", "least_found"), [(0, 0), (0.05, 0.85), (0.25, 0.6)])
def test_misaligned_pairs_are_found_and_good_ones_are_kept(share, least_found):
    pairs, wrong = corpus(1200, share)
    # It learns from about two thirds of them.
    found = set(np.flatnonzero(AlignmentJudge(pairs, 50_000).are_misaligned(pairs)))
    assert len(found & wrong) >= least_found * len(wrong) and len(found - wrong) < 0.02 * len(pairs)


@pytest.mark.parametrize(("count", "share"), [(100, 0.1), (800, 1.0)])
def test_a_corpus_that_tells_nothing_is_not_judged(count, share):
    assert AlignmentJudge(corpus(count, share)[0], 10**6).limit is None


def test_a_pair_does_not_vouch_for_itself():
    pairs = [(np.array([1, 2, 2]), np.array([3, 4])), *[(np.array([5, 6, 7]), np.array([8, 9]))] * 9]
    aligner, (source, target) = WordAligner.learn(pairs, 10, 10), pairs[0]
    with_itself, without = (
        aligner.gains(source[None], target[None], np.array([is_known])) for is_known in (False, True)
    )
    assert (with_itself > 2).all() and without == pytest.approx(1)


def test_clean_lists_them_and_a_run_that_began_without_the_check_resumes_without_it(tmp_path, monkeypatch):
    pairs, wrong = corpus(700, 0.1)
    for name, side in (("src", 0), ("trg", 1)):
        (tmp_path / f"train.{name}").write_text("".join(f"{pair[side]}\n" for pair in pairs))
        (tmp_path / f"val.{name}").write_text("s1 s2\n")

    def misaligned(run, updates):
        run.train(f"--clean --subword none --max-updates {updates}")
        data = run.folder / "training_state" / "data"
        entries = list(map(json.loads, (data / "dropped.jsonl").read_text().splitlines()))
        (data / "data.json").unlink()
        return {entry["line"] - 1 for entry in entries if "misaligned" in entry["reasons"]}

    new, old = (runs.EagerRun(tmp_path, tmp_path / name) for name in ("new", "old"))
    assert len(misaligned(new, 1) & wrong) > 0.8 * len(wrong) and "does not seem to translate" in new.log
    with monkeypatch.context() as patch:
        patch.setattr("sockeye_like.tasks.text.data.CLEANING_RULES", 1)
        assert not misaligned(old, 1)
    assert not misaligned(old, 2)
