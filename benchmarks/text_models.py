"""Trains the language model, the recurrent models, a fine-tuned model and one for two languages, on Multi30k.

Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import re
import time
from collections.abc import Iterable
from pathlib import Path

import sacrebleu
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from benchmarks.quality import joined_bleu
from benchmarks.workloads import text_flags
from sockeye_like import load
from sockeye_like.metrics.table import corpus_metric
from sockeye_like.storage.lines import read_lines

QUICK = "translation/small-quick"
SHAPES = {
    "small-quick": (QUICK, ""),
    "ssru": ("translation/small-quick", "--num-layers 6:2 --decoder ssru_transformer"),
    "rnn": (QUICK, "--encoder rnn --decoder rnn --num-layers 2"),
}
FRENCH_PAIRS = 2000
FRENCH_FLAGS = (
    "--max-num-epochs 30 --learning-rate-warmup 50 --transformer-dropout-prepost 0.3 --checkpoint-interval 200"
)


def lines(folder: Path, name: str) -> list[str]:
    return list(read_lines(str(corpus_file(folder, name)), "utf-8"))


def write(path: Path, text: Iterable[str]) -> Path:
    path.write_text("".join(f"{line}\n" for line in text))
    return path


def bleu(outputs: list[str], references: list[str]) -> str:
    return f"{joined_bleu(outputs, references):.2f}"


def language_model(bpe: Path, raw: Path, output: Path) -> None:
    training, *others = (corpus_file(bpe, f"{part}.en") for part in ("train", "val", "test2016"))
    minutes = train_preset("lm/small", ["-t", training, "-vt", others[0]], output / "lm")
    logs = [run_python(["-m", "sockeye_like.score", "-m", output / "lm", "-t", text]).output for text in others]
    row = [f"{minutes:.1f}", *(re.findall(r"Perplexity: ([\d.]+)", log)[0] for log in logs)]
    print_table(["minutes", "validation perplexity", "test2016 perplexity"], [row])


def recurrent(bpe: Path, raw: Path, output: Path) -> None:
    source, rows = lines(bpe, "test2016.en"), []
    minutes = {
        name: train_preset(preset, [*text_flags(bpe), *flags.split()], output / name)
        for name, (preset, flags) in SHAPES.items()
    }
    for name in SHAPES:
        model, start = load(output / name, use_cpu=True), time.perf_counter()
        translations = model.translate(source)
        rate = len(source) / (time.perf_counter() - start)
        rows.append([name, f"{minutes[name]:.1f}", bleu(translations, lines(bpe, "test2016.de")), f"{rate:.0f}"])
    print_table(["model", "minutes", "test2016 BLEU", "sentences a second"], rows)


def finetuning(bpe: Path, raw: Path, output: Path) -> None:
    """French has no subwords, so it is lowercased and split into words."""
    train_preset(QUICK, text_flags(bpe), output / "small-quick")
    tokenize, flags, rows = Tokenizer13a(), list[object](FRENCH_FLAGS.split()), []
    french = {
        part: [tokenize(line.lower()) for line in lines(raw, f"{part}.fr")] for part in ("train", "val", "test2016")
    }
    for part, source, target in (("train", "-s", "-t"), ("val", "-vs", "-vt")):
        flags += [source, write(output / f"french.{part}.en", lines(bpe, f"{part}.en")[:FRENCH_PAIRS])]
        flags += [target, write(output / f"french.{part}.fr", french[part][:FRENCH_PAIRS])]
    for name, start in (("scratch", []), ("finetuned", ["--finetune", output / "small-quick", "--extend-vocab"])):
        minutes = train_preset(QUICK, [*flags, *start], output / name)
        translations = load(output / name, use_cpu=True).translate(lines(bpe, "test2016.en"))
        rows.append([name, f"{minutes:.1f}", bleu(translations, french["test2016"])])
    print_table(["model", "minutes", "test2016 BLEU"], rows)


def two_languages(bpe: Path, raw: Path, output: Path) -> None:
    def tagged(part: str, language: str) -> list[str]:
        return [f"<{language}> {line}" for line in lines(raw, f"{part}.en")]

    flags = list[object]("--language-tag source --subword unigram --subword-vocab-size 8000 --max-num-epochs 3".split())
    for part, source, target in (("train", "-s", "-t"), ("val", "-vs", "-vt")):
        flags += [source, write(output / f"tagged.{part}", [*tagged(part, "de"), *tagged(part, "fr")])]
        flags += [target, write(output / f"mixed.{part}", [*lines(raw, f"{part}.de"), *lines(raw, f"{part}.fr")])]
    minutes = train_preset(QUICK, [*flags, "--checkpoint-interval", 1000], output / "two-languages")
    model, rows = load(output / "two-languages", use_cpu=True), []
    for language, other in (("de", "fr"), ("fr", "de")):
        translations = model.translate(tagged("test2016", language))
        asked, rival = lines(raw, f"test2016.{language}"), lines(raw, f"test2016.{other}")
        nearer = sum(
            sacrebleu.sentence_chrf(text, [own]).score > sacrebleu.sentence_chrf(text, [foreign]).score
            for text, own, foreign in zip(translations, asked, rival, strict=True)
        )
        score = corpus_metric("bleu", "13a")(translations, asked)
        rows.append([f"`<{language}>`", f"{minutes:.1f}", f"{score:.2f}", f"{nearer:,} of {len(asked):,}"])
    print_table(["tag", "minutes", "test2016 BLEU", "lines nearer to that language's reference, by chrF"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (language_model, recurrent, finetuning, two_languages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bpe", type=Path, help="a folder with train, val and test2016 in .en and .de, split by BPE")
    parser.add_argument("raw", type=Path, help="a folder with their raw text, in .fr too")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--parts", choices=parts, nargs="+", default=parts)
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(machine())
    for name in arguments.parts:
        parts[name](arguments.bpe, arguments.raw, arguments.output)


if __name__ == "__main__":
    main()
