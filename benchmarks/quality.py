"""Trains the small presets and Sockeye 3.1.34 on Multi30k, scores test2016, and plots validation BLEU against time.

Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.harness import corpus_file, machine, print_table, run_python, sockeye_environment, train_preset
from benchmarks.workloads import SHAPES, text_flags
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import read_lines
from sockeye_like.tokenizers.splitters import join_marked_subwords
from sockeye_like.training.checkpoint.history import read_metrics

#: The quick preset, as far as Sockeye has its settings, for five epochs
SOCKEYE_FLAGS = (
    "--batch-size 1536 --bucket-width 2 --optimizer-betas 0.9:0.98 --initial-learning-rate 0.004 "
    "--learning-rate-warmup 200 --learning-rate-scheduler-type linear-decay --max-updates 1400 "
    "--gradient-clipping-type norm --transformer-dropout-attention 0 --transformer-dropout-act 0 "
    "--checkpoint-interval 350 --decode-and-evaluate -1 --optimized-metric bleu"
)
RUNS = ("small-quick", "small-best", "sockeye")


def joined_bleu(outputs: Iterable[str], references: Iterable[str]) -> float:
    """On whole words, for text that is split into marked subwords."""
    return corpus_metric("bleu", "none")(*(list(map(join_marked_subwords, lines)) for lines in (outputs, references)))


def bleu(output: Path, reference: Path) -> float:
    return joined_bleu(read_lines(str(output), "utf-8"), read_lines(str(reference), "utf-8"))


def train(name: str, data: Path, model: Path) -> None:
    if name != "sockeye":
        train_preset(f"translation/{name}", text_flags(data), model)
    elif not (model / "params.best").exists():
        flags = [*text_flags(data), *SHAPES["small"].flags, *SOCKEYE_FLAGS.split()]
        run_python(["-m", "sockeye.train", *flags, "-o", model, "--use-cpu"], sockeye_environment())


def curve(model: Path, is_sockeyes: bool) -> list[tuple[float, float]]:
    """Minutes and BLEU at each checkpoint. Sockeye's BLEU is on subwords and its time is the last checkpoint's."""
    points = []
    for number, row in enumerate(read_metrics(model), 1):
        output, first = model / f"decode.output.0.{number:05d}", model / "args.yaml"
        seconds = output.stat().st_mtime - first.stat().st_mtime if is_sockeyes else row["time-elapsed"]
        points.append((seconds / 60, bleu(output, model / "decode.target.0")))
    return points


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train, val and test2016 in .en and .de, split by BPE")
    parser.add_argument("output", type=Path, help="a folder for the models and quality.png")
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=RUNS)
    arguments, rows = parser.parse_args(), []
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in arguments.runs:
        model, output = arguments.output / name, arguments.output / f"{name}.test2016"
        train(name, arguments.data, model)
        source, reference = (corpus_file(arguments.data, f"test2016.{language}") for language in ("en", "de"))
        run_python(["-m", "sockeye_like.translate", "-m", model, "-i", source, "-o", output, "--batch-size", 32])
        minutes, scores = zip(*curve(model, name == "sockeye"), strict=True)
        axes.plot(minutes, scores, marker=".", label="Sockeye" if name == "sockeye" else f"sockeye_like, {name}")
        rows.append([name, f"{minutes[-1]:.1f}", f"{max(scores):.2f}", f"{bleu(output, reference):.2f}"])
    axes.set(xlabel="minutes of training, checkpoints included", ylabel="validation BLEU", title="Multi30k en-de")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(arguments.output / "quality.png", dpi=100)
    print(machine())
    print_table(["run", "minutes", "validation BLEU", "test2016 BLEU"], rows)


if __name__ == "__main__":
    main()
