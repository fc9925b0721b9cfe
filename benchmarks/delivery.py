"""t5-small from English to French on a manual and on news, beside release 0.2: BLEU, and what could not be delivered.

Each data folder has JSON Lines with the keys en and fr, as test.jsonl.gz. For --runs tuned, the manual's also has train
and val. The model comes from the Hugging Face Hub, and a tuning run that the output folder holds is resumed.
"""

import argparse
import collections
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import corpus_file, machine, print_table, release_environment, run_python, train_preset
from sockeye_like.metrics.checks import FaultCounts, faults_of, usual_ratio_of
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import read_lines

MODEL, LANGUAGES = "google-t5/t5-small", ["--source-lang", "en", "--target-lang", "fr"]
#: A literal, or a role without a label. What :dfn: holds is prose, which the references mostly translate.
_CODE = re.compile(r"``.+?``(?!`)|(?!:dfn:)(?::[a-z]+)+:`[^`<]+`")


def column(folder: Path, part: str, language: str, most: int | None) -> list[str]:
    rows = map(json.loads, read_lines(str(corpus_file(folder, f"{part}.jsonl")), "utf-8"))
    return [row[language].replace("\n", " ") for row in rows][:most]


def failing(sources: Sequence[str], translations: Sequence[str], references: Sequence[str]) -> FaultCounts:
    counts, ratio = FaultCounts(), usual_ratio_of(sources, references)
    for line, pair in enumerate(zip(sources, translations, strict=True), 1):
        counts.add(line, faults_of(*pair, usual_ratio=ratio))
    return counts


def measured(
    model: object, sources: list[str], references: list[str], output: Path, environment: Mapping[str, str] | None = None
) -> list[str]:
    (source := output.with_suffix(".en")).write_text("".join(f"{line}\n" for line in sources), "utf-8")
    flags = ["-m", model, *LANGUAGES, "-i", source, "-o", output, "--batch-size", 32, "--use-cpu"]
    done = run_python(["-m", "sockeye_like.translate", *flags], environment)
    lines = list(read_lines(str(output), "utf-8"))
    codes = ([collections.Counter(_CODE.findall(line)) for line in side] for side in (sources, lines))
    counts = (
        sum("<unk>" in line or "⁇" in line for line in lines),
        sum(bool(given - written) for given, written in zip(*codes, strict=True)),
        failing(sources, lines, references).lines,
    )
    return [
        f"{corpus_metric('bleu', '13a')(lines, references):.2f}",
        *map(str, counts),
        f"{done.processor_seconds:.0f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manual", type=Path)
    parser.add_argument("news", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the translations and the tuned model")
    runs = ["references", "release-0.2", "untouched", "tuned"]
    parser.add_argument("--runs", choices=runs, nargs="+", default=runs)
    parser.add_argument("--lines", type=int, help="take only the first so many")
    parser.add_argument("--updates", type=int, default=1800, help="of the tuning; the preset's two epochs have more")
    arguments, rows = parser.parse_args(), []
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(machine())
    if "tuned" in arguments.runs:
        training, validation = (corpus_file(arguments.manual, f"{part}.jsonl") for part in ("train", "val"))
        flags = ["--finetune", MODEL, *LANGUAGES, "--corpus", training, "--validation-corpus", validation]
        flags += ["--max-updates", arguments.updates]
        minutes = train_preset("translation/finetune", flags, arguments.output / "tuned")
        print(f"Tuning has taken {minutes:.0f} minutes.")
    for name, folder in (("manual", arguments.manual), ("news", arguments.news)):
        sources, references = (column(folder, "test", language, arguments.lines) for language in ("en", "fr"))
        for run in arguments.runs:
            if run == "references":
                counts = failing(sources, references, references)
                print(f"The references of {name}: {counts.lines} of {len(sources):,} lines fail a check. {counts}")
                continue
            model = arguments.output / "tuned" if run == "tuned" else MODEL
            environment = release_environment() if run == "release-0.2" else None
            output = arguments.output / f"{name}-{run}.fr"
            rows.append([name, run, *measured(model, sources, references, output, environment)])
    print_table(
        ["text", "run", "BLEU", "with unknown tokens", "with broken code", "failing a check", "CPU seconds"], rows
    )


if __name__ == "__main__":
    main()
