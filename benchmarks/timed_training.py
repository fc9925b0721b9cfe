"""Runs one trainer's own command, and prints its real target tokens a second after the first updates.

Usage: ``python -m benchmarks.timed_training ours|sockeye WARM_UP_UPDATES FLAG...``
"""

import sys
import time
from typing import Any

marks: list[tuple[float, float]] = []


def run_ours(words: list[str]) -> None:
    from sockeye_like import train
    from sockeye_like.training.run_state import RunState

    advance = RunState.advance

    def timed(self: RunState) -> Any:
        result = advance(self)
        marks.append((time.perf_counter(), result.tally.count))
        return result

    RunState.advance = timed  # type: ignore[method-assign]
    train.main(words)


def run_sockeye(words: list[str]) -> None:
    from sockeye import train, training

    step = training.EarlyStoppingTrainer._step

    def timed(self: Any, batch: Any) -> Any:
        result = step(self, batch)
        marks.append((time.perf_counter(), int(batch.labels["target_label"].count_nonzero())))
        return result

    training.EarlyStoppingTrainer._step = timed
    sys.argv[1:] = words
    train.main()


def main() -> None:
    trainer, warm_up, *words = sys.argv[1:]
    try:
        (run_ours if trainer == "ours" else run_sockeye)(words)
    except SystemExit as ending:
        if ending.code:
            raise
    start, *measured = marks[int(warm_up) - 1 :]
    print("tokens a second:", sum(tokens for _, tokens in measured) / (measured[-1][0] - start[0]))


if __name__ == "__main__":
    main()
