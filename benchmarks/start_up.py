"""The whole command beside Sockeye 3.1.34's, for one epoch of the small model on 10,000 pairs."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import machine, print_table, run_python, sockeye_environment
from benchmarks.large_corpus import repeat
from benchmarks.workloads import SHAPES, text_flags

COMMANDS = ("sockeye.train --bucket-width 2", "sockeye.train", "sockeye_like.train", "sockeye_like.train --amp")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenized train.en, train.de, val.en and val.de")
    parser.add_argument("--rounds", type=int, default=2)
    arguments, seconds = parser.parse_args(), dict.fromkeys(COMMANDS, 0.0)
    with tempfile.TemporaryDirectory() as folder:
        flags = [*text_flags(arguments.data), *repeat(arguments.data, 10_000, Path(folder)), *SHAPES["small"].flags]
        flags += ["--max-num-epochs", 1, "--decode-and-evaluate", 0, "--use-cpu", "--overwrite-output"]
        for _ in range(arguments.rounds):
            for number, command in enumerate(COMMANDS):
                words = ["-m", *command.split(), *flags, "-o", f"{folder}/{number}"]
                seconds[command] += run_python(words, sockeye_environment()).seconds / arguments.rounds
    print(machine())
    rows = [[f"`{command}`", f"{own:.1f}", f"{seconds[COMMANDS[0]] / own:.2f}"] for command, own in seconds.items()]
    print_table(["command", "seconds", "ratio"], rows)


if __name__ == "__main__":
    main()
