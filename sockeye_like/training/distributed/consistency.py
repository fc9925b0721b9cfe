"""Checks that all workers, and a launch and the run that it would resume, have the same settings and data."""

import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sockeye_like.config.options import Change, differences, plain_values
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import AS_RECORDED
from sockeye_like.core.version import __version__
from sockeye_like.storage.files import write_file
from sockeye_like.storage.migrations import State
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.options import TrainerSettings

_SECONDS_TO_APPEAR = 10


def state_header(settings: TrainerSettings, inputs: Mapping[str, str], workers: Workers) -> dict[str, Any]:
    """What a state says of the launch that saved it."""
    return {
        "release": __version__,
        "arguments": plain_values(settings),
        "inputs": dict(inputs),
        "workers": workers.count,
    }


def check_workers_agree(settings: TrainerSettings, facts: Mapping[str, str], workers: Workers) -> None:
    facts = {**facts, "release": __version__, "--dry-run": str(settings.dry_run)}
    rank_zero_arguments, rank_zero_facts = workers.broadcast((plain_values(settings), facts))

    def compare() -> None:
        lines = differences(settings, rank_zero_arguments, Change.NEVER, Change.ON_RESUME)
        lines += _changes(rank_zero_facts, facts)
        if lines:
            raise UserError(
                f"Worker {workers.rank} was given another run than worker 0 (worker 0 -> worker {workers.rank}):"
                f"{_listed(lines)}\nStart the same command on the same data on every machine."
            )

    workers.on_all_ranks(compare)


def check_shared_folder(state_folder: Path, workers: Workers) -> None:
    if workers.count == 1:
        return
    path, token = state_folder / "launch", workers.broadcast(uuid.uuid4().hex.encode())
    workers.rank_zero_only(lambda: write_file(path, token))

    def look() -> None:
        # A network disk may take a moment to show a new file; listing the folder makes it look again.
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (path in state_folder.glob("*") and path.read_bytes() == token):
            if time.monotonic() > deadline:
                raise UserError(
                    f"Worker {workers.rank} does not see the output folder of worker 0 at {state_folder.parent}. "
                    "--output must lie on a disk that all machines share."
                )
            time.sleep(0.2)

    workers.on_all_ranks(look)


def check_resumable(state: State, settings: TrainerSettings, inputs: Mapping[str, str], higher_is_better: bool) -> None:
    lines = differences(settings, state["arguments"], Change.NEVER) + _changes(state["inputs"], inputs)
    if not lines and (before := state["higher_is_better"]) not in (None, higher_is_better):
        lines = [f"higher_is_better of the metric {settings.stopping.optimized_metric}: {before} -> {higher_is_better}"]
    if lines:
        raise UserError(
            f"The run in {settings.output} cannot be resumed, because this has changed (then -> now):{_listed(lines)}\n"
            f"To resume, restore it; {Path(settings.output) / 'args.yaml'} works as --config. "
            "To start again, choose another --output or add --overwrite-output. "
            f"To build on its best model, choose another --output and add --finetune {settings.output}."
        )


def changes_on_resume(state: State, settings: TrainerSettings, workers: Workers) -> list[str]:
    lines = differences(settings, state["arguments"], Change.ON_RESUME, Change.PER_WORKER)
    if state["workers"] != workers.count:
        before, now = state["arguments"], plain_values(settings)
        is_same = all(before.get(name) == now[name] for name in ("global_batch_size", "batches_per_update"))
        outcome = "stay the same" if is_same else "differ from an unbroken run's"
        lines.append(f"workers: {state['workers']} -> {workers.count}, and the updates {outcome}")
    return lines


def _changes(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    names = [name for name in {**before, **now} if before.get(name) != now.get(name)]
    names = [name for name in names if AS_RECORDED not in (before.get(name), now.get(name))]
    return [f"{name}: {before.get(name, 'unset')} -> {now.get(name, 'unset')}" for name in names]


def _listed(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines)
