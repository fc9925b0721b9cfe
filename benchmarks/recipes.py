"""What QLoRA saves, and what prompt fields, CPO and MBR decoding gain.

The data folder has manual/ and post-edits/ as JSON Lines, and multi30k/raw/. The pretrained models come from the
Hugging Face Hub. Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import sacrebleu
import torch

from benchmarks.cleaning import lines_of
from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from sockeye_like import load
from sockeye_like.data.text.augmentation import word_pairs
from sockeye_like.storage.lines import read_lines

T5, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
_STUDENT_PAIRS = 10_000


def rows_of(folder: Path, part: str, most: int | None) -> list[dict[str, Any]]:
    return list(map(json.loads, read_lines(str(corpus_file(folder, f"{part}.jsonl")), "utf-8")))[:most]


def words_of(line: str) -> list[str]:
    return re.findall(r"\w+", line)


def multi30k(arguments: argparse.Namespace, part: str, most: int | None) -> list[list[str]]:
    folder = arguments.data / "multi30k" / "raw"
    return [lines_of(folder, f"{part.replace('test', 'test2016')}.{code}")[:most] for code in ("en", "de")]


def scores(outputs: list[str], references: list[str]) -> list[str]:
    return [
        f"{metric.corpus_score(outputs, [references]).score:.2f}"
        for metric in (sacrebleu.CHRF(), sacrebleu.BLEU(force=True))
    ]


def tuned(arguments: argparse.Namespace, name: str, folder: Path, language: str, flags: list[object]) -> Path:
    data = ["--corpus", corpus_file(folder, "train.jsonl"), "--validation-corpus", corpus_file(folder, "val.jsonl")]
    flags = [*data, "--finetune", T5, "--source-lang", "en", "--target-lang", language, *flags]
    flags += ["--max-updates", arguments.updates, "--decode-and-evaluate", 0, "--optimized-metric", "perplexity"]
    train_preset("translation/finetune", flags, arguments.output / name)
    return Path(arguments.output, name)


def qlora(arguments: argparse.Namespace) -> None:
    (text := arguments.output / "line").write_text("A dog.\n")
    rows = []
    for dtype in ("bfloat16", "nf4"):
        folder, data = arguments.output / dtype, ["--task", "lm", "-t", text, "-vt", text, "--max-updates", 1]
        lora = ["--finetune", LANGUAGE_MODEL, "--lora-rank", 8, "--lora-base-dtype", dtype]
        run_python(["-m", "sockeye_like.train", *data, *lora, "-o", folder, "--use-cpu"])
        frozen = torch.load(folder / "params.base", weights_only=True)
        size = sum(tensor.nbytes for name, tensor in frozen.items() if "embed" not in name and "lm_head" not in name)
        rows.append([dtype, f"{size / 2**20:.1f}"])
    print_table(["frozen weights, apart from the embeddings", "MB"], rows)


def fields(arguments: argparse.Namespace) -> None:
    """A line's glossary has the words that the training data pairs with a word of its reference."""
    folder, table = arguments.data / "manual", []
    rows = rows_of(folder, arguments.part, arguments.lines)
    lexicon = word_pairs((row["en"], row["fr"]) for row in rows_of(folder, "train", None))
    glossaries = [
        {
            word: lexicon[word]
            for word in words_of(row["en"])
            if lexicon.get(word, word) in set(words_of(row["fr"])) - {word}
        }
        for row in rows
    ]
    for name, before, is_given in (
        ("plain", "", False),
        ("previous", "before: {previous} ", False),
        ("plain", "", True),
        ("terms", "terms: {terms} ", True),
    ):
        prompt = before + "translate English to French: {source}"
        model = load(tuned(arguments, name, folder, "fr", ["--prompt", prompt]), use_cpu=True)
        documents = [{"document": row["document"]} if before else {} for row in rows]
        given = {"glossary": glossaries} if is_given else {}
        outputs = model.translate([row["en"] for row in rows], fields=documents, **given)
        used = [term in line for line, terms in zip(outputs, glossaries, strict=True) for term in terms.values()]
        found = [*scores(outputs, [row["fr"] for row in rows]), f"{sum(used)} of {len(used)}"]
        table.append([name + ", with a glossary" * is_given, *found])
    print_table(["prompt", "chrF", "BLEU", "terms in the reference's form"], table)


def preferences(arguments: argparse.Namespace) -> None:
    folder, table = arguments.data / "post-edits", []
    rows = rows_of(folder, arguments.part, arguments.lines)
    edited = [row for row in rows if row["de"] != row["rejected"]]
    for name, flags in (("untouched", None), ("tuned", []), ("cpo", ["--preference-loss", "cpo"])):
        path = T5 if flags is None else tuned(arguments, name, folder, "de", [*flags, "--label-smoothing", 0])
        model = load(path, source_lang="en", target_lang="de", use_cpu=True)
        costs = (
            model.score([row["en"] for row in edited], [row[key] for row in edited], length_penalty_alpha=0)
            for key in ("de", "rejected")
        )
        share = sum(map(float.__lt__, *costs)) / len(edited)
        outputs = model.translate([row["en"] for row in rows], greedy=True, retry=False)
        table.append([name, f"{share:.1%}", *scores(outputs, [row["de"] for row in rows])])
    print_table(["t5-small", f"corrections preferred, of {len(edited)}", "chrF", "BLEU"], table)


def mbr(arguments: argparse.Namespace) -> None:
    sources, references = multi30k(arguments, arguments.part, arguments.lines)
    model, table = load(arguments.model, use_cpu=True), []
    searches: dict[str, dict[str, Any]] = {"beam of 5": {}, "MBR of 16": {"mbr": 16}, "MBR of 64": {"mbr": 64}}
    for name, search in searches.items():
        start = time.process_time()
        table.append(
            [name, *scores(model.translate(sources, **search), references), f"{time.process_time() - start:.0f}"]
        )
    print_table(["search", "chrF", "BLEU", "CPU seconds"], table)


def students(arguments: argparse.Namespace) -> None:
    """`translation/small-quick` learns the same sources with the references, and with two searches of the teacher."""
    sources, targets = multi30k(arguments, "train", _STUDENT_PAIRS)
    tests, references = multi30k(arguments, arguments.part, arguments.lines)
    teacher, table, raw = load(arguments.model, use_cpu=True), [], arguments.data / "multi30k" / "raw"
    searches: dict[str, dict[str, Any] | None] = {"references": None, "beam": {}, "mbr": {"mbr": 16}}
    for name, search in searches.items():
        if not (corpus := arguments.output / f"{name}.jsonl").exists():
            pairs = zip(sources, targets if search is None else teacher.translate(sources, **search), strict=True)
            corpus.write_text("".join(json.dumps({"en": en, "de": de}) + "\n" for en, de in pairs))
        flags = ["--corpus", corpus, "--columns", "en", "de", "--subword-vocab-size", 4000, "--max-num-epochs", 10]
        flags += ["-vs", corpus_file(raw, "val.en"), "-vt", corpus_file(raw, "val.de")]
        flags += ["--decode-and-evaluate", 0, "--optimized-metric", "perplexity"]
        train_preset("translation/small-quick", flags, folder := arguments.output / f"student-{name}")
        table.append([name, *scores(load(folder, use_cpu=True).translate(tests), references)])
    print_table(["the student's targets", "chrF", "BLEU"], table)


def main() -> None:
    runs = {run.__name__: run for run in (qlora, fields, preferences, mbr, students)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--runs", choices=runs, nargs="+", required=True)
    parser.add_argument("--model", help="for mbr and students: an English-German model of raw text")
    parser.add_argument("--updates", type=int, default=100, help="of each tuning")
    parser.add_argument("--part", choices=["val", "test"], default="test")
    parser.add_argument("--lines", type=int, help="take only the first so many")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(machine())
    for name in arguments.runs:
        runs[name](arguments)


if __name__ == "__main__":
    main()
