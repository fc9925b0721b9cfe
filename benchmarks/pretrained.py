"""Fine-tunes pretrained models on raw Multi30k, English to German, and scores test2016.

Runs that the output folder already holds are resumed, or taken as they are. The models come from the Hugging Face Hub.
"""

import argparse
import re
from pathlib import Path

import sacrebleu

from benchmarks.harness import corpus_file, machine, print_table, run_python, train_preset
from sockeye_like.storage.lines import read_lines

T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
LANGUAGES = ["--source-lang", "en", "--target-lang", "de"]
_SHORT = "--transformer-dropout-prepost 0 --max-num-epochs 1"
#: The model, and the flags beside the preset. Without flags, it is scored untouched.
RUNS = {
    "t5-untouched": (T5, None),
    "t5": (T5, f"{_SHORT} --checkpoint-interval 1000"),
    "t5-lora": (T5, f"{_SHORT} --lora-rank 32 --checkpoint-interval 300"),
    "smol-untouched": (SMOL, None),
    "smol-lora": (
        SMOL,
        "--lora-rank 32 --batch-size 256 --max-updates 60 --decode-and-evaluate 16 --validation-size 32",
    ),
}


def measure(name: str, data: Path, output: Path, lines: int) -> list[str]:
    (model, flags), folder, costs = RUNS[name], output / name, ["", "", ""]
    if flags:
        files = {"-s": "train.en", "-t": "train.de"}
        files |= {} if "--validation-size" in flags else {"-vs": "val.en", "-vt": "val.de"}
        text = [word for flag, file in files.items() for word in (flag, corpus_file(data, file))]
        minutes = train_preset("translation/finetune", ["--finetune", model, *LANGUAGES, *text, *flags.split()], folder)
        memory = max(map(float, re.findall(r"memory-mb (\d+)", (folder / "log").read_text("utf-8"))))
        state = max((folder / "training_state").glob("state.*")).stat().st_size / 2**20
        costs = [f"{minutes:.1f}", f"{memory:,.0f}", f"{state:,.0f}"]
    sources, references = (
        list(read_lines(str(corpus_file(data, f"test2016.{side}")), "utf-8")) for side in ("en", "de")
    )
    source, translated = output / f"test.{lines}.en", output / f"{name}.{lines}.de"
    source.write_text("".join(f"{line}\n" for line in sources[:lines]), "utf-8")
    if not translated.exists():
        search = ["--batch-size", 32, "--use-cpu", *(["--greedy"] if model == SMOL else [])]
        partial = translated.with_suffix(".partial")
        run_python(
            [
                "-m",
                "sockeye_like.translate",
                "-m",
                folder if flags else model,
                *LANGUAGES,
                "-i",
                source,
                "-o",
                partial,
                *search,
            ]
        )
        partial.replace(translated)
    bleu = sacrebleu.corpus_bleu(list(read_lines(str(translated), "utf-8")), [references[:lines]]).score
    return [name, *costs, f"{bleu:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with raw train, val and test2016 in .en and .de")
    parser.add_argument("output", type=Path, help="a folder for the models")
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=list(RUNS))
    parser.add_argument("--lines", type=int, default=1000, help="how many of the test lines to score")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    print(machine())
    rows = [measure(name, arguments.data, arguments.output, arguments.lines) for name in arguments.runs]
    print_table(["run", "minutes", "memory, MB", "state, MB", "test2016 BLEU"], rows)


if __name__ == "__main__":
    main()
