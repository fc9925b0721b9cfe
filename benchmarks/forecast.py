"""A dry run's forecast beside the real run of the same command: peak memory, disk and time."""

import argparse
import gzip
import itertools
import re
import tempfile
from pathlib import Path

from benchmarks.harness import corpus_file, machine, print_table, run_python
from benchmarks.workloads import FILES

_UNITS = {"MB": 1, "GB": 1024}


def commands(text: Path, speech: Path, folder: Path) -> dict[str, list[object]]:
    """The runs are cut short, so that all four take about 25 minutes on two cores."""
    files = {flag: corpus_file(text, name) for flag, name in FILES.items()}
    few = files | {flag: folder / FILES[flag] for flag in ("-s", "-t")}
    for flag in ("-s", "-t"):
        with (gzip.open if files[flag].suffix == ".gz" else open)(files[flag], "rb") as lines:
            few[flag].write_bytes(b"".join(itertools.islice(lines, 750)))
    whole, part = (list(itertools.chain(*given.items())) for given in (files, few))
    recordings = ["--manifest", speech / "train.tsv", "--validation-manifest", speech / "val.tsv"]
    flags = {
        "small": ("translation/small --max-updates 600", whole),
        "base": ("translation/base --max-updates 2 --checkpoint-interval 1 --decode-and-evaluate 32", whole),
        "t5-small": ("translation/finetune --finetune google-t5/t5-small --source-lang en --target-lang de", part),
        "whisper-tiny": (
            "speech/finetune --finetune openai/whisper-tiny --source-lang en --max-updates 60",
            recordings,
        ),
    }
    return {name: ["--config", *words.split(), *data] for name, (words, data) in flags.items()}


def compare(words: list[object], model: Path) -> list[str]:
    command = ["-m", "sockeye_like.train", *words, "-o", model, "--use-cpu"]
    report = run_python([*command, "--dry-run"]).output
    real = run_python(command)
    print(report, real.output, sep="\n", flush=True)
    memory, disk = (re.findall(rf"^{title}: ([\d.,]+) (.B)", report, re.MULTILINE)[0] for title in ("Memory", "Disk"))
    clock = re.findall(r"the end after (?:at most )?([\d:]+)", report)[0].split(":")
    foretold = [
        *(float(number.replace(",", "")) * _UNITS[unit] for number, unit in (memory, disk)),
        sum(int(part) * 60**place for place, part in enumerate(reversed(clock))),
    ]
    taken = [
        real.peak_megabytes,
        sum(path.lstat().st_size for path in model.rglob("*") if not path.is_dir()) / 2**20,
        sum(map(float, re.findall(r"Time: ([\d.]+) s;", real.output))),
    ]
    return [f"{ours:,.0f} for {true:,.0f} ({ours / true - 1:+.0%})" for ours, true in zip(foretold, taken, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="raw Multi30k")
    parser.add_argument("--speech", type=Path, required=True, help="AN4")
    parser.add_argument("--runs", nargs="+", help="some of small, base, t5-small and whisper-tiny")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        known = commands(arguments.text, arguments.speech, folder)
        rows = [[name, *compare(known[name], folder / name)] for name in arguments.runs or known]
    print_table(["run", "peak memory, MB", "disk, MB", "seconds"], rows)
    print(f"\n{machine()}")


if __name__ == "__main__":
    main()
