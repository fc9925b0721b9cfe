import re

import pytest
import torch

from sockeye_like import UserError
from sockeye_like.training.optim.options import SPANNING_SCHEDULES, ScheduleOptions
from sockeye_like.training.optim.schedule import Schedule
from test.helpers.runs import assert_same_run

pytestmark = pytest.mark.eager


def schedule(kind, **settings):
    options = ScheduleOptions(initial_learning_rate=2, learning_rate_scheduler_type=kind, **settings)
    return Schedule(options, (16, None), lambda: 0.0)


@pytest.mark.parametrize(
    ("kind", "warmup", "rates"),
    [
        ("none", 0, [2, 2, 2, 2]),
        ("none", 4, [0.5, 2, 2, 2]),
        ("plateau-reduce", 4, [0.5, 2, 2, 2]),
        ("inv-sqrt-decay", 0, [2, 1, 0.5, 0.4]),
        ("inv-sqrt-decay", 4, [0.25, 1, 0.5, 0.4]),
        ("linear-decay", 4, [0.5 * 15 / 16, 1.5, 0, 0]),
        ("warmup-stable-decay", 4, [0.5, 2, 0, 0]),
    ],
)
def test_rates(kind, warmup, rates):
    assert [schedule(kind, learning_rate_warmup=warmup).rate(update) for update in (1, 4, 16, 25)] == rates


def test_a_plateau_cuts_the_rate_but_not_while_warming_up():
    plateau = schedule(
        "plateau-reduce",
        learning_rate_reduce_num_not_improved=2,
        learning_rate_reduce_factor=0.5,
        learning_rate_warmup=4,
    )
    improved = [True, False, False, False, False, True, False, False]
    cuts = [plateau.after_checkpoint(better, update, 0.0) for update, better in enumerate(improved, 1)]
    assert cuts == [False, False, False, True, False, False, False, True]
    assert plateau.rate(9) == 0.5


def test_the_schedules_for_speech(run):
    held = schedule("warm-hold-decay", learning_rate_warmup=4, learning_rate_hold=3, learning_rate_decay_power=2)
    assert [held.rate(update) for update in (1, 4, 7, 11)] == [0.5, 2, 2, 0.5]
    run.train("--learning-rate-scheduler-type noam --learning-rate-warmup 7 --max-updates 10")
    assert run.column("learning-rate") == pytest.approx([0.01 * 16**-0.5 * min(s**-0.5, s * 7**-1.5) for s in (5, 10)])


def epochs_until_the_floor(first_miss, kind="anneal", **settings):
    epoch = 0
    options = ScheduleOptions(
        initial_learning_rate=1e-3, learning_rate_scheduler_type=kind, min_learning_rate=1e-5, **settings
    )
    rates = Schedule(options, (None, None), lambda: epoch)
    while not rates.is_below_minimum(epoch):
        epoch += 1
        rates.after_checkpoint(epoch < first_miss if kind != "anneal" else epoch != first_miss, epoch, 0.0)
    return epoch


def test_annealing_ends_where_the_recipe_does():
    recipe = {"learning_rate_anneal_epoch": 15, "learning_rate_reduce_factor": 0.5**0.5}
    assert epochs_until_the_floor(0, **recipe) == 28 and epochs_until_the_floor(10, **recipe) == 23
    assert epochs_until_the_floor(3, learning_rate_anneal_min_epoch=4, **recipe) == 28
    tenths = {"learning_rate_reduce_factor": 0.1, "learning_rate_reduce_num_not_improved": 1}
    assert epochs_until_the_floor(5, "plateau-reduce", **tenths) == 7


def test_the_recipes_controls_in_a_run_that_is_broken_twice(run):
    flags = (
        "--checkpoint-each-epoch --learning-rate-scheduler-type anneal --learning-rate-anneal-epoch 2 "
        "--learning-rate-reduce-factor 0.5 --min-learning-rate 0.004 --update-interval 2 --shortest-first-epochs 1 "
        "--learning-rate-reference-batch 8 --learning-rate-ramp-epochs 2"
    )
    (unbroken := run.beside("unbroken")).train(flags)
    run.train(f"{flags} --max-updates 2")
    run.train(f"{flags} --max-updates 12")
    run.train(flags)
    assert_same_run(run, unbroken)
    assert run.column("updates") == [4, 8, 12, 16] and run.column("learning-rate") == [0.015, 0.02, 0.01, 0.005]
    assert re.search(r"Epoch 4: loss [\d.]+, perplexity [\d.]+", run.log) and "below --min-learning-rate" in run.log


def test_the_cosine_is_torchs():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 2)
    annealing = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16)
    for update in range(1, 17):
        optimizer.step()
        annealing.step()
        assert schedule("cosine-decay").rate(update) == pytest.approx(annealing.get_last_lr()[0], abs=1e-12)


def test_a_schedule_spans_the_epochs(run):
    flags = "--learning-rate-scheduler-type warmup-stable-decay --learning-rate-decay-share 0.5"
    run.train(f"{flags} --max-num-epochs 2 --checkpoint-interval 1")
    assert run.column("learning-rate") == pytest.approx([0.01 * min(1, left / 7) for left in range(13, -1, -1)])


@pytest.mark.parametrize("kind", SPANNING_SCHEDULES)
def test_training_past_the_end_of_a_schedule_is_refused(run, kind):
    flags = f"--learning-rate-scheduler-type {kind}"
    run.train(f"{flags} --max-updates 10 --max-checkpoints 1")
    arguments = (run.folder / "args.yaml").read_text()
    for limits in ("--max-updates 11", "--max-updates 11 --dry-run", "--max-num-epochs 2"):
        with pytest.raises(UserError, match="0 at --max-updates 10,.*--finetune.*--overwrite-output"):
            run.train(f"{flags} {limits}")
    assert (run.folder / "args.yaml").read_text() == arguments
    # Any limit within the schedule will do, in either unit.
    assert run.train(f"{flags} --max-num-epochs 1 --max-updates 99").updates == 7
    assert run.train(f"{flags} --max-updates 10").updates == 10
    with pytest.raises(UserError, match="--max-updates 10"):
        run.train(f"{flags} --max-updates 11")


def test_a_schedule_of_epochs_is_not_passed_after_the_batch_size_has_changed(run):
    flags = "--learning-rate-scheduler-type linear-decay"
    run.train(f"{flags} --max-num-epochs 2 --max-checkpoints 1")
    for limits in ("--max-num-epochs 3", "--max-updates 14 --batch-size 26"):
        with pytest.raises(UserError, match="0 at --max-num-epochs 2,"):
            run.train(f"{flags} {limits}")
    # 12 examples are left of the first epoch, and the second has 52.
    assert run.train(f"{flags} --max-num-epochs 2 --batch-size 26").updates == 5 + 1 + 2
