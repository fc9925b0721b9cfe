import pytest

from sockeye_like.config.training import ScheduleOptions
from sockeye_like.training.schedule import Schedule


def schedule(kind, **settings):
    return Schedule(ScheduleOptions(initial_learning_rate=2, learning_rate_scheduler_type=kind, **settings), 16)


@pytest.mark.parametrize(
    ("kind", "warmup", "rates"),
    [
        ("none", 0, [2, 2, 2, 2]),
        ("none", 4, [0.5, 2, 2, 2]),
        ("plateau-reduce", 4, [0.5, 2, 2, 2]),
        ("inv-sqrt-decay", 0, [2, 1, 0.5, 0.4]),
        ("inv-sqrt-decay", 4, [0.25, 1, 0.5, 0.4]),
        ("linear-decay", 4, [0.5 * 15 / 16, 1.5, 0, 0]),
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
    cuts = [plateau.observe(better, update) for update, better in enumerate(improved, 1)]
    assert cuts == [False, False, False, True, False, False, False, True]
    assert plateau.rate(9) == 0.5
