"""Spoils 30% of raw Multi30k, and measures what the data report finds and the BLEU that --clean wins back.

Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import collections
import json
import random
import tempfile
from pathlib import Path

import sacrebleu

from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from sockeye_like import load
from sockeye_like.storage.lines import read_lines
from sockeye_like.training.checkpoint.history import read_metrics

#: Each way of spoiling a pair, and the share of all pairs that it gets
WAYS = {
    "duplicate": 0.06,
    "copy of the source": 0.06,
    "target cut short or run on": 0.04,
    "target of another pair": 0.04,
    "French target": 0.05,
    "validation pair": 0.03,
    "damaged characters": 0.02,
}
FLAGS = "--subword unigram --decode-and-evaluate 0 --optimized-metric perplexity"


def lines_of(data: Path, name: str) -> list[str]:
    return list(read_lines(str(corpus_file(data, name)), "utf-8"))


def spoiled(data: Path) -> tuple[list[tuple[str, str]], list[str]]:
    """The pairs, and what was done to each."""
    english, german, french = (lines_of(data, f"train.{language}") for language in ("en", "de", "fr"))
    validation = list(zip(lines_of(data, "val.en"), lines_of(data, "val.de"), strict=True))
    chance, pairs = random.Random(0), list[tuple[str, str]]()
    ways = ["untouched", *chance.choices([*WAYS, "untouched"], [*WAYS.values(), 0.7], k=len(english) - 1)]
    for source, target, other, way in zip(english, german, french, ways, strict=True):
        words, place = target.split(), chance.randrange(len(target))
        outlying = " ".join(
            words[: len(words) // 4 + 1] if chance.random() < 0.5 else [target, *chance.sample(german, 2)]
        )
        choices = {
            "duplicate": chance.choice(pairs or [(source, target)]),
            "copy of the source": (source, source),
            "target cut short or run on": (source, outlying),
            "target of another pair": (source, chance.choice(german)),
            "French target": (source, other),
            "validation pair": chance.choice(validation),
            "damaged characters": (source, f"{target[:place]}\ufffd{target[place + 1 :]}"),
        }
        pairs.append(choices.get(way, (source, target)))
    return pairs, ways


def misaligned(pairs: list[tuple[str, str]], path: Path) -> list[str]:
    """Writes the different pairs, of which 5% get the target of another. Returns what was done to each."""
    chance, pairs = random.Random(0), list(dict.fromkeys(pairs))
    ways = chance.choices(["target of another pair", "untouched"], [0.05, 0.95], k=len(pairs))
    rows = (
        {"en": pair[0], "fr": (pair if way == "untouched" else chance.choice(pairs))[1]}
        for pair, way in zip(pairs, ways, strict=True)
    )
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), "utf-8")
    return ways


def report(corpus: Path, ways: list[str], language: str, flags: list[object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        data = ["--corpus", corpus, "--source-lang", "en", "--target-lang", language, "--subword", "none", *flags]
        run_python(["-m", "sockeye_like.prepare_data", *data, "--clean", "-o", folder])
        listed = list(map(json.loads, read_lines(f"{folder}/dropped.jsonl", "utf-8")))
    counts, dropped = collections.Counter(ways), collections.Counter(ways[entry["line"] - 1] for entry in listed)
    by_words = collections.Counter(ways[entry["line"] - 1] for entry in listed if "misaligned" in entry["reasons"])
    print_table(
        ["pairs", "number", "dropped", "as misaligned"],
        [
            [way, f"{count:,}", f"{dropped[way] / count:.1%}", f"{by_words[way] / count:.1%}"]
            for way, count in counts.items()
        ],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="a folder with raw train, val and test2016 in .en and .de, and train.fr"
    )
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--only-report", action="store_true", help="train nothing")
    parser.add_argument("--others", type=Path, nargs="*", default=[], help="JSON Lines with en and fr, to misalign too")
    arguments = parser.parse_args()
    data, output = arguments.data, arguments.output
    output.mkdir(parents=True, exist_ok=True)
    pairs, ways = spoiled(data)
    corpus = output / "spoiled.jsonl"
    corpus.write_text("".join(json.dumps({"en": source, "de": target}) + "\n" for source, target in pairs), "utf-8")
    shared = ["-vs", corpus_file(data, "val.en"), "-vt", corpus_file(data, "val.de"), *FLAGS.split()]
    runs: dict[str, list[object]] = {
        "untouched": ["-s", corpus_file(data, "train.en"), "-t", corpus_file(data, "train.de")],
        "spoiled": ["--corpus", corpus],
        "cleaned": ["--corpus", corpus, "--clean"],
    }
    print(machine())
    report(corpus, ways, "de", shared[:4])
    sources = {
        "3,000 pairs of Multi30k": list(
            zip(*(lines_of(data, f"train.{code}")[-3000:] for code in ("en", "fr")), strict=True)
        )
    }
    for path in arguments.others:
        sources[str(path)] = [(row["en"], row["fr"]) for row in map(json.loads, read_lines(str(path), "utf-8"))]
    for name, intact in sources.items():
        print(f"\n{name}")
        report(output / "misaligned.jsonl", misaligned(intact, output / "misaligned.jsonl"), "fr", [])
    if arguments.only_report:
        return
    scores = []
    for name, flags in runs.items():
        # An epoch of the cleaned data is shorter, so it gets the same number of updates instead.
        updates = int(read_metrics(output / "spoiled")[-1]["updates"]) if name == "cleaned" else None
        flags += ["--max-updates", updates] if updates else ["--max-num-epochs", 3]
        train_preset(
            "translation/small-quick", [*flags, *shared, "--source-lang", "en", "--target-lang", "de"], output / name
        )
        outputs = load(output / name, use_cpu=True).translate(lines_of(data, "test2016.en"))
        scores.append([name, f"{sacrebleu.corpus_bleu(outputs, [lines_of(data, 'test2016.de')]).score:.2f}"])
    print_table(["training data", "test2016 BLEU"], scores)


if __name__ == "__main__":
    main()
