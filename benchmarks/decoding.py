"""Decoding speed at beam 5 beside Sockeye 3.1.34, CTranslate2 and release 0.2, all with one model's weights."""

import argparse
import re
import statistics
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import ctranslate2

from benchmarks.harness import corpus_file, machine, release_environment, run_python, sockeye_environment
from benchmarks.quality import joined_bleu
from benchmarks.sockeye_twin import write_split, write_twin
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import read_lines

TOP_K = 100
#: Seconds for the lines, loading aside, and the output
Turn = tuple[float, list[str]]


def sockeye(twin: Path, source: Path, batch_size: int) -> Turn:
    """It traces its model on the first batch. So it gets one more batch, and the time of one alone is taken off."""
    lines = source.read_text().splitlines(keepends=True)
    warm_up, both, output = (source.with_name(name) for name in ("warm-up", "both", "output"))
    warm_up.write_text("".join(lines[:batch_size]))
    both.write_text("".join(lines[:batch_size] + lines))
    commands = [f"translate -m {twin} -i {i} -o {output} --batch-size {batch_size} --use-cpu" for i in (warm_up, both)]
    log = run_python(["-m", "benchmarks.sockeye_commands", *commands], sockeye_environment()).output
    first, second = map(float, re.findall(r"Total time: ([\d.]+)", log))
    return second - first, output.read_text().splitlines()[batch_size:]


def ours(
    twin: Path, source: Path, batch_size: int | None, *flags: object, environment: Mapping[str, str] | None = None
) -> Turn:
    output = source.with_name("output")
    words = [
        "-m",
        twin,
        "-i",
        source,
        "-o",
        output,
        *["--batch-size", batch_size] * bool(batch_size),
        "--use-cpu",
        *flags,
    ]
    log = run_python(["-m", "sockeye_like.translate", *words], environment).output
    return float(re.findall(r"lines in ([\d.]+) s", log)[0]), output.read_text().splitlines()


def exported(folder: Path, source: Path, batch_size: int, dtype: str) -> Turn:
    seconds, *lines = run_python(
        ["-m", "benchmarks.ctranslate2_alone", folder, source, batch_size, dtype]
    ).output.splitlines()
    return float(seconds), lines


def whole_word_bleu(stored: Transformer, outputs: list[str], references: list[str]) -> float:
    if stored.tokenizers.takes_raw_text:
        return corpus_metric("bleu", "13a")(
            [stored.tokenizers.target.splitter.join(line.split()) for line in outputs], references
        )
    return joined_bleu(outputs, references)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model folder of ours, trained on that data")
    parser.add_argument("data", type=Path, help="a folder with its train.en and train.de, and test2016.en and .de")
    parser.add_argument("--lines", type=int, help="decode only the first so many")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 1])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    stored, data = Transformer.read(arguments.model), arguments.data
    references = list(read_lines(str(corpus_file(data, "test2016.de")), "utf-8"))[: arguments.lines]
    print(f"{machine()}, CTranslate2 {ctranslate2.__version__}; {len(references)} lines\n")
    print(
        "| batch size | decoder | sentences a second | to Sockeye | to CTranslate2 float32 | BLEU |\n"
        + "| --- " * 6
        + "|"
    )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        twin = write_twin(arguments.model, (corpus_file(data, "train.en"), corpus_file(data, "train.de")), folder)
        source = write_split(stored, corpus_file(data, "test2016.en"), folder / "test", arguments.lines)
        run_python(["-m", "sockeye_like.export", "-m", twin, "-o", folder / "exported"])
        text = ["-s", folder / "source", "-t", folder / "target"]
        run_python(["-m", "sockeye_like.lexicon", "create", "-m", twin, *text, "-k", TOP_K, "-o", folder / "lexicon"])
        engine, shortlist = ["--engine", "ctranslate2"], ["--restrict-lexicon", folder / "lexicon"]
        for size in arguments.batch_sizes:
            decoders = {
                "Sockeye": partial(sockeye, twin, source, size),
                "release 0.2": partial(ours, twin, source, size, environment=release_environment()),
                "sockeye_like": partial(ours, twin, source, size),
                "sockeye_like with a shortlist": partial(ours, twin, source, size, *shortlist),
                "sockeye_like `--dtype int8`": partial(ours, twin, source, size, "--dtype", "int8"),
                "sockeye_like `--engine ctranslate2`": partial(ours, twin, source, size, *engine),
                "the same with a shortlist": partial(ours, twin, source, size, *engine, *shortlist),
                "CTranslate2": partial(exported, folder / "exported", source, size, "float32"),
                "CTranslate2, int8": partial(exported, folder / "exported", source, size, "int8"),
            }
            rounds = [{name: decode() for name, decode in decoders.items()} for _ in range(arguments.rounds)]
            seconds = {name: statistics.fmean(turns[name][0] for turns in rounds) for name in decoders}
            for name, (_, outputs) in rounds[0].items():
                bleu = whole_word_bleu(stored, outputs, references)
                ratios = " | ".join(f"{seconds[rival] / seconds[name]:.2f}" for rival in ("Sockeye", "CTranslate2"))
                print(f"| {size} | {name} | {len(outputs) / seconds[name]:.0f} | {ratios} | {bleu:.2f} |", flush=True)


if __name__ == "__main__":
    main()
