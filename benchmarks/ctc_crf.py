"""An update with CTC-CRF beside one with CTC, by order and units, on the encoder and batches of the speech presets."""

import argparse
import contextlib
import re
import tempfile
from pathlib import Path

from benchmarks.harness import ROOT, machine, print_table
from benchmarks.turns import started

UNITS = {"characters": "--units char", "subwords": "--subword unigram --subword-vocab-size 100"}
ORDERS = (2, 3, 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.tsv and val.tsv")
    parser.add_argument("--rounds", type=int, default=8)
    arguments, rows = parser.parse_args(), []
    lines = (ROOT / "arguments" / "speech" / "ctc.yaml").read_text().splitlines(keepends=True)
    manifests = ["--manifest", arguments.data / "train.tsv", "--validation-manifest", arguments.data / "val.tsv"]
    for name, units in UNITS.items():
        with contextlib.ExitStack() as stack:
            folder, runs = Path(stack.enter_context(tempfile.TemporaryDirectory())), {}
            (folder / "preset.yaml").write_text("".join(line for line in lines if not line.startswith("subword")))
            for order in (0, *ORDERS):
                objective = ["--objective", "ctc-crf", "--crf-order", order] if order else []
                flags = ["--config", folder / "preset.yaml", *manifests, *units.split(), *objective, "--use-cpu"]
                command = ["-m", "benchmarks.timed_training", "ours", *flags, "-o", folder / str(order)]
                runs[order] = stack.enter_context(started(command, {}))
                runs[order].take_turn(2)
            seconds = dict.fromkeys(runs, 0.0)
            for _ in range(arguments.rounds):
                for order, run in runs.items():
                    seconds[order] += run.take_turn(3).seconds
            for order in ORDERS:
                sizes = re.findall(r"([\d,]+) (?:classes|states)", (folder / str(order) / "log").read_text())
                rows.append([name, sizes[0], str(order), sizes[1], f"{seconds[order] / seconds[0]:.2f}"])
    print(machine())
    print_table(["units", "classes", "order", "states", "time of an update, to CTC's"], rows)


if __name__ == "__main__":
    main()
