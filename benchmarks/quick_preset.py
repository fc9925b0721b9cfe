"""The whole command of `translation/small-quick` beside release 0.2's: both at once, with one thread each."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import corpus_file, machine, print_table, release_environment, run_python
from benchmarks.quality import bleu
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import read_lines
from sockeye_like.training.checkpoint.history import read_metrics


def measure(arguments: argparse.Namespace, name: str, environment: dict[str, str]) -> list[str]:
    def files(part: str) -> list[Path]:
        return [corpus_file(arguments.data, f"{part}.{language}") for language in ("en", arguments.language)]

    model, common = arguments.output / name, ["--threads", 1, "--use-cpu"]
    data = [
        word for pair in zip(("-s", "-t", "-vs", "-vt"), files("train") + files("val"), strict=True) for word in pair
    ]
    flags = ["--config", "translation/small-quick", *data, *["--subword", "unigram"] * arguments.raw, "-o", model]
    flags += ["--seed", arguments.seed, "--overwrite-output"]
    done = run_python(["-m", "sockeye_like.train", *flags, *common], environment)
    output, (source, reference) = model / "test2016", files("test2016")
    flags = ["-m", model, "-i", source, "-o", output, "--batch-size", 32]
    run_python(["-m", "sockeye_like.translate", *flags, *common], environment)
    lines = [list(read_lines(str(path), "utf-8")) for path in (output, reference)]
    test = corpus_metric("bleu", "13a")(*lines) if arguments.raw else bleu(output, reference)
    validation = max(row["bleu-val"] for row in read_metrics(model))
    return [
        name,
        f"{done.processor_seconds / 60:.1f}",
        f"{done.peak_megabytes:,.0f}",
        f"{validation:.2f}",
        f"{test:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train, val and test2016 of English and another language")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--language", default="de", help="the ending of the target's files")
    parser.add_argument("--raw", action="store_true", help="the text is raw, and not split by BPE")
    parser.add_argument("--seed", type=int, default=1)
    arguments, contestants = parser.parse_args(), {"release-0.2": release_environment(), "small-quick": {}}
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(measure, arguments, *contestant) for contestant in contestants.items()]
    print(machine())
    print_table(["run", "CPU minutes", "peak MB", "validation BLEU", "test2016 BLEU"], [run.result() for run in runs])


if __name__ == "__main__":
    main()
