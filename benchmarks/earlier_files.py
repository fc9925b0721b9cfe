"""Does all that an earlier commit has stored open here? That commit itself writes the files.

python -m benchmarks.earlier_files --text MULTI30K/raw --speech AN4 [--commit bbca146]

It prepares data, trains halfway, exports and decodes. This checkout then decodes with that model and its exports,
trains on that prepared data, and resumes the run.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.earlier_commit import RUNS, data_flags, preset_and_flags
from benchmarks.harness import FIRST_RELEASE, ROOT, print_table, run_python, tree_of
from sockeye_like.training.checkpoint.history import read_metrics

_HALF = 4


def command(tree: Path, name: str, *words: object) -> str:
    # -P keeps the working folder, which is this checkout, off the path.
    return run_python(["-P", "-m", f"sockeye_like.{name}", *words], {"PYTHONPATH": str(tree)}).output


def try_run(earlier: Path, flags: list[object], data: list[object], inputs: Path, folder: Path) -> list[str]:
    model, is_speech = folder / "model", "--manifest" in data

    def train(tree: Path, output: Path, updates: int, files: list[object] = data) -> list[dict[str, float | None]]:
        limits = ["--max-updates", updates, "--checkpoint-interval", _HALF, "--decode-and-evaluate", 0]
        steady = ["--optimized-metric", "perplexity", "--learning-rate-scheduler-type", "none", "--average-best", 0]
        command(tree, "train", "--config", *flags, *files, *limits, *steady, "-o", output, "--use-cpu", "--threads", 1)
        return list(read_metrics(output))

    def decode(tree: Path, source: Path) -> str:
        use = ["transcribe", "--ctc-weight", 0] if "transducer" in str(flags[0]) else ["transcribe"]
        words = [*(use if is_speech else ["translate", "--max-output-length", 15]), "-m", source, "-i", inputs]
        output = folder / f"{tree.name}.{source.name}.out"
        command(tree, *map(str, words), "-o", output, "--batch-size", 32)
        return output.read_text(encoding="utf-8")

    def agreement(source: Path) -> str:
        pairs = list(zip(decode(earlier, source).splitlines(), decode(ROOT, source).splitlines(), strict=True))
        return f"{sum(then == now for then, now in pairs)} of {len(pairs)}"

    train(earlier, model, _HALF)
    row, exports = [agreement(model)], []
    # The first release could not read its own exports.
    if (earlier / "sockeye_like" / "serve.py").exists():
        for kind in ["native", *(["transformers"] if "--finetune" in flags else [] if is_speech else ["ctranslate2"])]:
            command(earlier, "export", "-m", model, "-o", folder / kind, "--format", kind, "--dtype", "float32")
            exports.append(f"{kind}: {agreement(folder / kind)}")
    copy = shutil.copytree(model, folder / "continued", symlinks=True)
    then, now = (train(*where, 2 * _HALF)[-1]["perplexity-val"] or 0 for where in ((earlier, copy), (ROOT, model)))
    row += [", ".join(exports), f"{abs(now / then - 1):.1g}"]
    if "--finetune" in flags:
        return [*row, ""]
    training = (
        data[:2]
        if is_speech
        else [word for name in ("-s", "-t") if name in data for word in data[data.index(name) :][:2]]
    )
    task = ["--task", "speech" if is_speech else "translation" if "-s" in data else "lm"]
    command(earlier, "prepare_data", "--config", flags[0], *task, *training, "-o", folder / "prepared")
    validation = data[2:] if is_speech else [word for word in data if word not in training]
    train(ROOT, folder / "on-prepared", _HALF, ["--prepared-data", folder / "prepared", *validation])
    return [*row, "trains"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="raw train.en, train.de, val.en and val.de")
    parser.add_argument("--speech", type=Path, required=True, help="a folder with the manifest val.tsv")
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--runs", choices=RUNS, nargs="+", default=["translation", "lm", "ctc"])
    arguments, rows = parser.parse_args(), []
    earlier = tree_of(arguments.commit)
    for name in arguments.runs:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            data = data_flags(RUNS[name], arguments.text, arguments.speech, folder)
            rows.append([name, *try_run(earlier, preset_and_flags(RUNS[name], earlier, folder), *data, folder)])
            print(*rows[-1], sep=" | ", flush=True)
    titles = [
        "run",
        "same lines from the model",
        "from its exports",
        "gap in perplexity after a resume",
        "prepared data",
    ]
    print_table(titles, rows)


if __name__ == "__main__":
    main()
