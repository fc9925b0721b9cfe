import math
import re
import time

import pytest
import torch

from sockeye_like import RunFailed
from sockeye_like.training.early_stopping import has_diverged
from test.helpers.faults import after_update
from test.helpers.runs import SCRIPTED, scripted

pytestmark = pytest.mark.eager


@pytest.mark.parametrize(
    ("flags", "updates"),
    [
        ("--max-updates 3", [3]),
        ("--max-num-epochs 2", [5, 10, 14]),
        ("--max-num-epochs 2 --update-interval 2", [5, 8]),
        ("--max-samples 53", [5, 8]),
        ("--max-checkpoints 2", [5, 10]),
        ("--max-checkpoints 2 --max-updates 6", [5, 6]),
    ],
)
def test_each_limit_ends_with_a_validated_best_model(run, flags, updates):
    state = run.train(flags)
    assert run.column("updates") == updates and (state.updates, state.checkpoint) == (updates[-1], len(updates))
    assert state.best_metric == min(run.column("perplexity-val")) and not state.converged
    assert str((run.folder / "params.best").readlink()) == f"params.{state.best_checkpoint:05d}"


def test_the_time_limit_is_tested_at_checkpoints_and_counts_all_launches(run):
    with after_update(2, lambda: time.sleep(1)):
        assert run.train("--max-seconds 1").updates == 5
    assert run.train("--max-seconds 1").updates == 5


@pytest.mark.parametrize(
    ("flags", "scores", "last", "best"),
    [
        ("--max-num-checkpoint-not-improved 2", [1, 3, 2, 4, 4, 1], 6, 4),
        ("--max-num-checkpoint-not-improved 2 --checkpoint-improvement-threshold 1", [1, 3, 3.4, 3.9, 9], 4, 4),
        ("--max-num-checkpoint-not-improved 1 --min-updates 6", [1], 6, 1),
        ("--max-num-checkpoint-not-improved 1 --min-num-epochs 1", [1], 7, 1),
        ("--max-num-checkpoint-not-improved 1 --min-samples 53", [1], 8, 1),
        ("--max-num-checkpoint-not-improved 2", [1, None, None, None, 0, 0], 6, 1),
        ("", [1, 2], 12, 2),
    ],
)
def test_patience(run, flags, scores, last, best):
    state = run.train(f"{SCRIPTED} {flags}", metrics=scripted(*scores))
    assert (state.checkpoint, state.best_checkpoint, state.converged) == (last, best, True)
    assert [row["converged"] for row in run.rows()] == ["False"] * (last - 1) + ["True"]
    assert bool(re.search("Stopping:.*default", run.log)) == (not flags)


def test_lower_may_be_better(run):
    state = run.train(f"{SCRIPTED} --max-updates 3", metrics=scripted(3, 1, 2, higher_is_better=False))
    assert (state.best_checkpoint, state.best_metric) == (2, 1)


def test_more_patience_lets_a_converged_run_go_on(run):
    for patience, last in ((1, 2), (1, 2), (3, 4)):
        state = run.train(f"{SCRIPTED} --max-num-checkpoint-not-improved {patience}", metrics=scripted(1))
        assert (state.checkpoint, state.converged) == (last, True)
    assert [row["converged"] for row in run.rows()].count("True") == 1


def test_a_metric_that_never_works_cannot_keep_a_run_going_for_ever(run):
    with pytest.raises(RunFailed, match="scripted"):
        run.train(SCRIPTED, metrics=scripted(None))
    assert run.column("scripted-val") == [None] * 10 and (run.folder / "params.best").exists()


@pytest.mark.parametrize("reloads", [True, False])
def test_a_plateau_rolls_weights_and_optimizer_back(run, reloads):
    flags = f"{SCRIPTED} --learning-rate-reduce-num-not-improved 2 --learning-rate-reduce-factor 1e-9 --max-updates 5"
    run.train(flags + " --no-reload-on-learning-rate-reduce" * (not reloads), metrics=scripted(1, 2, 0))
    assert run.column("learning-rate") == pytest.approx([0.01] * 4 + [1e-11], rel=1e-6, abs=0)
    torch.testing.assert_close(run.weights(), run.weights("params.00002" if reloads else "params.00004"))
    assert not torch.allclose(run.weights("params.00002")["output.bias"], run.weights("params.00004")["output.bias"])
    optimizer_state = torch.load(run.states()[-1], weights_only=True)["learner"]["moments"]
    assert optimizer_state[0]["step"] == (3 if reloads else 5)


@pytest.mark.parametrize(
    ("earlier", "loss", "perplexity", "diverged"),
    [
        ([], 9, 500, False),
        ([300], 9, 500, False),
        ([300, 150], 9, 201, True),
        ([5], 9, 199, False),
        ([], math.nan, 1, True),
    ],
)
def test_what_counts_as_divergence(earlier, loss, perplexity, diverged):
    assert has_diverged([{"perplexity-val": value} for value in earlier], loss, perplexity, 100) == diverged


def test_a_diverged_run_keeps_its_good_checkpoints_only(run):
    def ruin(event):
        event.model.output.bias.data[0] = 50

    with pytest.raises(RunFailed, match="diverged"):
        run.train("--max-updates 20", callbacks=[ruin])
    assert [row["diverged"] for row in run.rows()] == ["False", "True"] and run.checkpoints_kept() == [0, 1]
    assert run.train("--max-updates 10").checkpoint == 2
