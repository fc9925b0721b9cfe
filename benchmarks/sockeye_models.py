"""Models that the real Sockeye trains, in a spread of shapes, must give the same results here as there."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import run_python, sockeye_environment
from sockeye_like import load
from sockeye_like.demos.translation import distinct_numbers, english, german
from sockeye_like.metrics.table import corpus_metric

# Briefly trained, so that the search has real choices to make.
TRAINING = (
    "--num-layers 2 --transformer-model-size 32 --transformer-attention-heads 4 --max-seq-len 20 "
    "--transformer-feed-forward-num-hidden 48 --batch-size 300 --initial-learning-rate 0.006 --max-updates 200 "
    "--learning-rate-warmup 30 --decode-and-evaluate 0 --use-cpu"
)
SHAPES = {
    "defaults": "",
    "post-norm, gelu": "--transformer-preprocess : --transformer-postprocess drn --transformer-activation-type gelu",
    "GLU, swish1, untied": "--transformer-feed-forward-use-glu --transformer-activation-type swish1 "
    "--weight-tying-type none",
    "learned positions, src_trg": "--transformer-positional-embedding-type learned --weight-tying-type src_trg",
    "unequal depths, widths and heads, trg_softmax": "--num-layers 3:1 --transformer-model-size 24:32 "
    "--transformer-attention-heads 3:8 --weight-tying-type trg_softmax",
    "pre-norm encoder, post-norm decoder, one head": "--transformer-preprocess n: --transformer-postprocess dr:drn "
    "--transformer-attention-heads 1",
}


def compare(folder: Path, model: Path) -> tuple[float, int, float, float]:
    def lines(path: Path) -> list[str]:
        return path.read_text().splitlines()

    ours, sources, references = load(model, use_cpu=True), lines(folder / "test.en"), lines(folder / "test.de")
    scores = zip(ours.score(sources, references), lines(model.with_suffix(".scores")), strict=True)
    greedy = zip(ours.translate(sources, greedy=True), lines(model.with_suffix(".greedy")), strict=True)
    bleu = corpus_metric("bleu", "none")
    return (
        max(abs(own - float(theirs)) for own, theirs in scores),
        sum(own == theirs for own, theirs in greedy),
        bleu(lines(model.with_suffix(".beam")), references),
        bleu(ours.translate(sources), references),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--version", default="3.1.34", help="Sockeye's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, numbers = Path(temporary), distinct_numbers(4000)
        for name, own in (("test", numbers[:200]), ("train", numbers[200:])):
            for suffix, spell in (("en", english), ("de", german)):
                (folder / f"{name}.{suffix}").write_text("".join(f"{spell(number)}\n" for number in own))
        source, target, commands = folder / "test.en", folder / "test.de", []
        for index, shape in enumerate(SHAPES.values()):
            model, data = folder / str(index), f"-s {folder}/train.en -t {folder}/train.de -vs {source} -vt {target}"
            commands += [
                f"train {data} -o {model} {TRAINING} {shape}",
                f"score -m {model} -s {source} -t {target} -o {model}.scores --use-cpu",
                f"translate -m {model} -i {source} -o {model}.greedy --beam-size 1 --batch-size 50 --use-cpu",
                f"translate -m {model} -i {source} -o {model}.beam --batch-size 50 --use-cpu",
            ]
        run_python(["-m", "benchmarks.sockeye_commands", *commands], sockeye_environment(arguments.version))
        results = [compare(folder, folder / str(index)) for index in range(len(SHAPES))]
    print(
        "| shape | largest score difference | same greedy output | Sockeye's beam BLEU | ours |\n" + "| --- " * 5 + "|"
    )
    for name, (difference, same, theirs, ours) in zip(SHAPES, results, strict=True):
        print(f"| {name} | {difference:.0e} | {same} of 200 | {theirs:.2f} | {ours:.2f} |")
    sys.exit(any(difference > 1e-3 or same < 200 or ours < theirs for difference, same, theirs, ours in results))


if __name__ == "__main__":
    main()
