"""This checkout beside an earlier commit: are weights and outputs the same for each family, and is it as fast?

python -m benchmarks.earlier_commit --text MULTI30K/raw --speech AN4 [--commit bbca146]
"""

import argparse
import re
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.harness import FIRST_RELEASE, ROOT, corpus_file, machine, print_table, run_python, tree_of
from sockeye_like.storage.lines import read_lines

_TUNING = "--source-lang en --target-lang de --max-seq-len 64"
#: By name: a preset, and further flags. A pretrained model is one of the tests' tiny ones, with random weights.
RUNS = {
    "translation": "translation/small",
    "translation, Muon and O2": "translation/small-quick --subword bpe --amp-dtype bfloat16 --batch-size 256",
    "translation, recurrent": "translation/small --encoder rnn --decoder ssru_transformer --subword-sampling 0.5",
    "lm": "lm/small --subword unigram",
    **{name: f"speech/{name}" for name in ("ctc", "ctc-crf", "attention", "transducer", "streaming")},
    "t5": f"translation/finetune --finetune t5 {_TUNING}",
    "marian": f"translation/finetune --finetune marian {_TUNING} --extend-vocab",
    "qwen2": f"translation/finetune --finetune qwen2 {_TUNING} --lora-rank 4",
    "whisper": "speech/finetune --finetune whisper --batch-frames 1000",
    "wav2vec2": "speech/finetune --finetune xls-r --batch-frames 1000 --extend-vocab",
}


@dataclass(frozen=True)
class Result:
    weights: dict[str, torch.Tensor]
    outputs: list[str]
    #: Of training, then of decoding at each batch size
    seconds: list[float]


def data_flags(flags: str, text: Path, speech: Path, folder: Path) -> tuple[list[object], Path]:
    """For training, and the file to decode."""
    if flags.startswith("speech"):
        return ["--manifest", speech / "val.tsv", "--validation-manifest", speech / "val.tsv"], speech / "val.tsv"
    for name, count in (("train.en", 3000), ("train.de", 3000), ("val.en", 64), ("val.de", 64)):
        lines = list(read_lines(str(corpus_file(text, name)), "utf-8"))[:count]
        (folder / name).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    target: list[object] = ["-t", folder / "train.de", "-vt", folder / "val.de"]
    if flags.startswith("lm"):
        return target, folder / "val.de"
    return [*target, "-s", folder / "train.en", "-vs", folder / "val.en"], folder / "val.en"


def preset_and_flags(line: str, tree: Path, folder: Path) -> list[object]:
    """Presets change, so both commits get that of the earlier `tree`."""
    preset, *words = line.split()
    flags: list[object] = [tree / "arguments" / f"{preset}.yaml", *words]
    if "--finetune" in words:
        from test.helpers import hf_speech, hf_text

        name = words[at := words.index("--finetune") + 1]
        is_text = name in hf_text.FAMILIES
        flags[1 + at] = (
            hf_text.build(hf_text.FAMILIES[name], folder / name) if is_text else hf_speech.build(name, folder / name)
        )
    return flags


def measure(tree: Path, flags: list[object], data: list[object], inputs: Path, updates: int, model: Path) -> Result:
    def command(name: str, *words: object) -> str:
        # -P keeps the working folder, which is this checkout, off the path.
        line = ["-P", "-m", f"sockeye_like.{name}", *words, "--use-cpu", "--threads", 1]
        return run_python(line, {"PYTHONPATH": str(tree)}).output

    limits = ["--max-updates", updates, "--log-interval", updates // 2, "--overwrite-output"]
    log = command("train", "--config", *flags, *data, "-o", model, *limits, "--decode-and-evaluate", 4)
    # The second half of the updates, as seconds a token
    seconds, outputs = [1 / float(re.findall(r"(\d+) \w+/s", log)[-1])], []
    is_speech, output = "--manifest" in data, model.with_suffix(".out")
    use = ["transcribe"] if is_speech else ["translate", "--max-output-length", 15]
    for size in (1, 32):
        log = command(*use, "-m", model, "-i", inputs, "-o", output, "--batch-size", size)
        seconds.append(float(re.findall(r"in ([\d.]+) s", log)[-1]))
        outputs.append(output.read_text(encoding="utf-8"))
    return Result(torch.load(model / "params.best", weights_only=True), outputs, seconds)


def compare(then: list[Result], now: list[Result]) -> list[str]:
    old, new = then[0], now[0]
    gap = max(float((old.weights[name] - new.weights[name]).abs().max()) for name in old.weights | new.weights)
    rounds = [[a / b for a, b in zip(x.seconds, y.seconds, strict=True)] for x, y in zip(then, now, strict=True)]
    speeds = [f"{statistics.median(ratios):.2f}" for ratios in zip(*rounds, strict=True)]
    return [f"{gap:.1g}", "the same" if old.outputs == new.outputs else "DIFFER", *speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="raw train.en, train.de, val.en and val.de")
    parser.add_argument("--speech", type=Path, required=True, help="a folder with the manifest val.tsv")
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=RUNS)
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=1, help="the two take turns, and the median ratio is shown")
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as temporary:
        folder, trees = Path(temporary), (tree_of(arguments.commit), ROOT)
        for name in arguments.runs:
            data = data_flags(RUNS[name], arguments.text, arguments.speech, folder)
            flags = preset_and_flags(RUNS[name], trees[0], folder)
            turns = trees * arguments.rounds
            results = [measure(tree, flags, *data, arguments.updates, folder / "model") for tree in turns]
            rows.append([name, *compare(results[0::2], results[1::2])])
            print(*rows[-1], flush=True)
    print_table(["run", "largest gap in a weight", "outputs", "training", "decoding by 1", "decoding by 32"], rows)
    print(f"\nSpeeds are multiples of {arguments.commit}'s, on one thread. {machine()}")


if __name__ == "__main__":
    main()
