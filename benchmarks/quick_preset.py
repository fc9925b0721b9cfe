"""The whole command of `translation/small-quick` beside release 0.1's: both at once, with one thread each."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import corpus_file, machine, print_table, release_environment, run_python
from benchmarks.quality import bleu
from benchmarks.workloads import text_flags
from sockeye_like.training.checkpoint.history import read_metrics


def measure(data: Path, model: Path, environment: dict[str, str]) -> list[str]:
    flags = ["--config", "translation/small-quick", *text_flags(data), "-o", model, "--overwrite-output"]
    seconds = run_python(["-m", "sockeye_like.train", *flags, "--threads", 1, "--use-cpu"], environment).seconds
    output, (source, reference) = model / "test2016", (corpus_file(data, f"test2016.{one}") for one in ("en", "de"))
    flags = ["-m", model, "-i", source, "-o", output, "--batch-size", 32]
    run_python(["-m", "sockeye_like.translate", *flags, "--threads", 1, "--use-cpu"], environment)
    validation = max(row["bleu-val"] for row in read_metrics(model))
    return [model.name, f"{seconds / 60:.1f}", f"{validation:.2f}", f"{bleu(output, reference):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train, val and test2016 in .en and .de, split by BPE")
    parser.add_argument("output", type=Path, help="a folder for the models")
    arguments, contestants = parser.parse_args(), {"release-0.1": release_environment(), "small-quick": {}}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(measure, arguments.data, arguments.output / name, own) for name, own in contestants.items()]
    print(machine())
    print_table(["run", "minutes", "validation BLEU", "test2016 BLEU"], [run.result() for run in runs])


if __name__ == "__main__":
    main()
