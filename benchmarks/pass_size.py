"""How fast a CPU gets through one update when it is cut into passes of each size. The sizes take turns on one batch."""

import argparse
import collections
import dataclasses
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import machine, print_table
from benchmarks.workloads import text_flags
from sockeye_like.process.lifecycle import keep_freed_memory, limit_kernel_caches, use_huge_pages
from sockeye_like.train import train

TEXT_SIZES, SPEECH_SIZES = (512, 1024, 2048, 4096, 8192, 16384), (2000, 4000, 8000, 16000, 32000, 64000)


def speeds(words: Sequence[object], sizes: Sequence[int], rounds: int) -> list[str]:
    """Each as a share of the best."""
    from sockeye_like.training.step import TrainingStep

    update, seconds = TrainingStep.update, collections.defaultdict[int, list[float]](list)

    def in_every_size(step: TrainingStep, *arguments: Any) -> Any:
        for size in [*sizes, *reversed(sizes)] * rounds:
            step.sizer.cut, start = dataclasses.replace(step.sizer.cut, limit=size), time.perf_counter()
            result = update(step, *arguments)
            seconds[size].append(time.perf_counter() - start)
        return result

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TrainingStep, "update", in_every_size):
        limits = "--max-updates", 1, "--decode-and-evaluate", 0, "--optimized-metric", "perplexity", "--use-cpu", "-q"
        train([*map(str, (*words, *limits)), "-o", folder])
    return [f"{min(map(min, seconds.values())) / min(seconds[size]):.2f}" for size in sizes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="Multi30k, split into subwords")
    parser.add_argument("--speech", type=Path, required=True, help="AN4")
    arguments = parser.parse_args()
    for set_up in (keep_freed_memory, use_huge_pages, limit_kernel_caches):
        set_up()
    text = [*text_flags(arguments.text), "--batch-type", "max-word", "--global-batch-size"]
    small = speeds(["--config", "translation/small-quick", *text, 16384], TEXT_SIZES, 2)
    base = speeds(["--config", "translation/base", *text, 8192], TEXT_SIZES[:-1], 1)
    print_table(["positions in a pass", *map(str, TEXT_SIZES)], [["small-quick", *small], ["base", *base, ""]])
    speech = "--manifest", arguments.speech / "train.tsv", "--validation-manifest", arguments.speech / "val.tsv"
    ctc = speeds(["--config", "speech/ctc", *speech, "--global-batch-size", SPEECH_SIZES[-1]], SPEECH_SIZES, 1)
    print_table(["frames in a pass", *map(str, SPEECH_SIZES)], [["speech/ctc", *ctc]])
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
