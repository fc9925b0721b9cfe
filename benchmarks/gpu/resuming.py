"""With --deterministic, a run that is resumed must end with the bits of an unbroken one."""

from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu.bench import Bench, require_at_most
from benchmarks.gpu.tasks import Settings, precision_settings, precisions_on, tasks_of, usual_half

_VARIANTS: dict[str, Settings] = {
    "Muon": {"optimizer": "muon"},
    "EMA and activation checkpointing": {"ema_decay": 0.9, "activation_checkpointing": True},
}


def check(bench: Bench, group: str) -> None:
    """Each task runs with --amp, and the first in every precision and variant."""
    first, *others = tasks_of(group, bench, has_dropout=True)
    half = usual_half(bench)
    cases = [(first, half, name) for name in _VARIANTS] + [(task, half, "Adam") for task in others]
    cases += [(first, precision, "Adam") for precision in precisions_on(bench)]
    for task, precision, variant in cases[:1] if bench.is_rehearsal else cases:
        with bench.case(f"{task.name}, {precision}, {variant}") as figures:
            settings = precision_settings(precision, bench, task) | _VARIANTS.get(variant, {})
            # In float16 the first updates may overflow.
            half_way = 2 if bench.is_rehearsal else 6
            unbroken, resumed = bench.new_folder(), bench.new_folder()
            for output, updates in ((unbroken, 2 * half_way), (resumed, half_way), (resumed, 2 * half_way)):
                task.train(
                    output=output, max_updates=updates, checkpoint_interval=half_way, deterministic=True, **settings
                )
            require_same_weights(figures, resumed, unbroken)


def weights_of(folder: Path, place: int = -1) -> list[Tensor]:
    """Those of the run's last checkpoint, or with 0 those that it began with."""
    return list(torch.load(sorted(folder.glob("params.0*"))[place], weights_only=True).values())


def require_same_weights(figures: Settings, resumed: Path, unbroken: Path) -> None:
    ours, expected, first = weights_of(resumed), weights_of(unbroken), weights_of(unbroken, 0)
    if all(map(torch.equal, expected, first)):
        raise AssertionError("No update has changed the weights.")
    differing = sum(not torch.equal(one, other) for one, other in zip(ours, expected, strict=True))
    require_at_most(figures, "tensors_that_differ", differing, 0)
