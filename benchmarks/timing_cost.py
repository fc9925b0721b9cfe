"""What telling the shares of the time costs an update. It is far below an update's noise, and so is timed alone."""

import argparse
import collections
import tempfile
import timeit
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import machine
from benchmarks.workloads import text_flags
from sockeye_like.train import train
from sockeye_like.training.clock import Clock
from sockeye_like.training.step import TrainingStep

UPDATES, REPEATS = 10, 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Multi30k, split into subwords")
    data = map(str, text_flags(parser.parse_args().text))
    update, seconds = TrainingStep.update, collections.defaultdict[str, float](float)

    def timed(step: TrainingStep, batches: Any, first_number: int, number: int) -> Any:
        with mock.patch.object(Clock, "label", autospec=True, side_effect=Clock.label) as spans:
            result = update(step, batches, first_number, number)
        clock, passes = Clock(), step.passes(batches, first_number)

        def keep_books() -> None:
            # The loop has two phases around the step.
            for _ in range(spans.call_count + 2):
                with clock.phase("computing"):
                    pass
            step.sizer.flops.of(passes)

        seconds["books"] += timeit.timeit(keep_books, number=REPEATS) / REPEATS
        seconds["updates"] += result.step_seconds
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TrainingStep, "update", timed):
        flags = f"--config translation/small-quick --max-updates {UPDATES} --decode-and-evaluate 0 --use-cpu -q"
        train([*flags.split(), *data, "-o", folder])
    share = seconds["books"] / seconds["updates"]
    print(f"{1e6 * seconds['books'] / UPDATES:.0f} microseconds, which is {share:.3%} of an update.\n{machine()}")


if __name__ == "__main__":
    main()
