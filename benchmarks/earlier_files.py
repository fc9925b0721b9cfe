"""Does all that an earlier commit has stored open here? That commit itself writes the files.

python -m benchmarks.earlier_files --text MULTI30K/raw --speech AN4 [--commit bbca146]

It prepares data, trains halfway, exports and decodes. This checkout then decodes with that model and its exports,
trains on that prepared data, and resumes the run.
"""

import argparse
import itertools
import math
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.earlier_commit import RUNS, data_flags, preset_and_flags
from benchmarks.harness import FIRST_RELEASE, ROOT, print_table, run_python, tree_of
from sockeye_like.training.checkpoint.history import read_metrics

_HALF = 4
#: They change a weak model's lines, and differently in each commit. So each switches off those that it has on.
_AIDS = ("--protect", "--retry", "--prevent-unk")
_TINY = "--num-layers 1 --transformer-model-size 32 --transformer-feed-forward-num-hidden 32"


def command(tree: Path, name: object, *words: object) -> str:
    # -P keeps the working folder, which is this checkout, off the path.
    return run_python(["-P", "-m", f"sockeye_like.{name}", *words], {"PYTHONPATH": str(tree)}).output


def train(tree: Path, words: Sequence[object], output: Path, updates: int) -> float:
    """Returns the validation perplexity."""
    limits = ["--max-updates", updates, "--checkpoint-interval", _HALF, "--decode-and-evaluate", 0]
    steady = ["--optimized-metric", "perplexity", "--learning-rate-scheduler-type", "none", "--average-best", 0]
    command(tree, "train", *words, *limits, *steady, "-o", output, "--use-cpu", "--threads", 1)
    return read_metrics(output)[-1]["perplexity-val"] or math.nan


def same_lines(earlier: Path, use: Sequence[object], model: Path) -> str:
    outputs = []
    for tree in (earlier, ROOT):
        words = [*use, "-m", model, "-o", output := model.with_suffix(f".{len(outputs)}"), "--batch-size", 32]
        reference = (tree / "docs" / "flags.md").read_text(encoding="utf-8") if use[0] == "translate" else ""
        command(tree, *words, *(f"{name}=false" for name in _AIDS if f"`{name} true" in reference))
        outputs.append(output.read_text(encoding="utf-8").splitlines())
    return f"{sum(then == now for then, now in zip(*outputs, strict=True))} of {len(outputs[0])}"


def gap_on_prepared_data(earlier: Path, data: list[object], folder: Path) -> float:
    files = dict(zip(data[::2], data[1::2], strict=True))
    task = ["--task", "speech" if "--manifest" in files else "translation" if "-s" in files else "lm"]
    training = [word for name in ("-s", "-t", "--manifest") if name in files for word in (name, files.pop(name))]
    units = ["--subword", "unigram", "--subword-vocab-size", 60 if task[1] == "speech" else 500]
    command(
        earlier,
        "prepare_data",
        *task,
        *training,
        *units,
        *["--shared-vocab"] * ("-s" in training),
        "-o",
        folder / "data",
    )
    words = [*task, "--prepared-data", folder / "data", *itertools.chain(*files.items()), *_TINY.split()]
    then = train(earlier, words, folder / "on-data-then", _HALF)
    # Commits may draw a new model's weights differently.
    now = train(ROOT, [*words, "--params", folder / "on-data-then" / "params.00000"], folder / "on-data-now", _HALF)
    return abs(now / then - 1)


def try_run(earlier: Path, flags: list[object], data: list[object], inputs: Path, folder: Path) -> list[str]:
    model, words, is_speech = folder / "model", ["--config", *flags, *data], "--manifest" in data
    use = ["transcribe", "-i", inputs] if is_speech else ["translate", "-i", inputs, "--max-output-length", 15]
    # The first release did not rescore a transducer with CTC.
    use += ["--ctc-weight", 0] if "transducer" in str(flags[0]) else []
    train(earlier, words, model, _HALF)
    row, exports = [same_lines(earlier, use, model)], []
    # The first release could not read its own exports.
    if (earlier / "sockeye_like" / "serve.py").exists():
        foreign = ["transformers"] if "--finetune" in flags else ["ctranslate2"] if "-s" in data else []
        for kind in ["native", *foreign]:
            command(earlier, "export", "-m", model, "-o", folder / kind, "--format", kind, "--dtype", "float32")
            exports.append(f"{kind}: {same_lines(earlier, use, folder / kind)}")
    copy = shutil.copytree(model, folder / "continued", symlinks=True)
    then, now = train(earlier, words, copy, 2 * _HALF), train(ROOT, words, model, 2 * _HALF)
    prepared = "" if "--finetune" in flags else f"{gap_on_prepared_data(earlier, data, folder):.1g}"
    return [*row, ", ".join(exports), f"{abs(now / then - 1):.1g}", prepared]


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
            # The preset goes by its name, as in a user's command.
            flags = [RUNS[name].split()[0], *preset_and_flags(RUNS[name], earlier, folder)[1:]]
            rows.append([name, *try_run(earlier, flags, *data, folder)])
            print(*rows[-1], sep=" | ", flush=True)
    titles = [
        "run",
        "same lines from the model",
        "from its exports",
        "gap in perplexity after a resume",
        "and on prepared data",
    ]
    print_table(titles, rows)


if __name__ == "__main__":
    main()
