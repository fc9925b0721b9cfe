"""What QLoRA saves, and what prompt fields, CPO and MBR decoding gain.

The data folder has manual/ and post-edits/ as JSON Lines, and multi30k/raw/. The pretrained models come from the
Hugging Face Hub. Runs that the output folder already holds are resumed, or taken as they are.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import sacrebleu
import torch

from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from sockeye_like import load
from sockeye_like.storage.lines import read_lines

T5, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def rows_of(folder: Path, part: str, most: int | None) -> list[dict[str, Any]]:
    return list(map(json.loads, read_lines(str(corpus_file(folder, f"{part}.jsonl")), "utf-8")))[:most]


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
    folder, table = arguments.data / "manual", []
    rows = rows_of(folder, arguments.part, arguments.lines)
    for name, before in (("plain", ""), ("previous", "before: {previous} "), ("terms", "terms: {terms} ")):
        prompt = before + "translate English to French: {source}"
        model = load(tuned(arguments, name, folder, "fr", ["--prompt", prompt]), use_cpu=True)
        documents = [{"document": row["document"]} if before else {} for row in rows]
        outputs = model.translate([row["en"] for row in rows], fields=documents)
        table.append([name, *scores(outputs, [row["fr"] for row in rows])])
    print_table(["prompt", "chrF", "BLEU"], table)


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
    folder, part = arguments.data / "multi30k" / "raw", arguments.part.replace("test", "test2016")
    sources, references = (
        list(read_lines(str(corpus_file(folder, f"{part}.{code}")), "utf-8"))[: arguments.lines]
        for code in ("en", "de")
    )
    model, table = load(arguments.model, use_cpu=True), []
    searches: dict[str, dict[str, Any]] = {"beam of 5": {}, "MBR of 16": {"mbr": 16}, "MBR of 64": {"mbr": 64}}
    for name, search in searches.items():
        start = time.process_time()
        table.append(
            [name, *scores(model.translate(sources, **search), references), f"{time.process_time() - start:.0f}"]
        )
    print_table(["search", "chrF", "BLEU", "CPU seconds"], table)


def main() -> None:
    runs = {run.__name__: run for run in (qlora, fields, preferences, mbr)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--runs", choices=runs, nargs="+", required=True)
    parser.add_argument("--model", help="for mbr: an English-German model of raw text")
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
