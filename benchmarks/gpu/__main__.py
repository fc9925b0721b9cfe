"""The command, and the parts that it runs."""

import argparse
import dataclasses
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks import gpu
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Part, run_parts

_SPEECH = ("av", "jiwer", "soundfile", "soxr")
_PRETRAINED = ("babel", "chardet", "peft", "safetensors", "transformers")
_RESUMING = ("filetype",)
#: The groups of `tasks.py`, and the libraries that they need
_GROUPS = {"text": (), "speech": _SPEECH, "pretrained": _PRETRAINED, "pretrained-speech": _PRETRAINED + _SPEECH}


def _for_each_group(kind: str, function: str, seconds: int, more: tuple[str, ...] = ()) -> list[Part]:
    return [Part(f"{kind}-{group}", function, (group,), seconds, needs + more) for group, needs in _GROUPS.items()]


def _timed(name: str, function: str, *arguments: str, seconds: int = 90, needs: tuple[str, ...] = ()) -> Part:
    return Part(name, function, arguments, seconds, needs, is_alone=True)


#: The most telling come first.
PARTS = [
    Part("machine", "machine:describe", seconds=60, needs=("torch",), is_alone=True, is_essential=True),
    *_for_each_group("gradients", "gradients:check", 150),
    Part("workers", "workers:check", seconds=150, needs=("safetensors", *_RESUMING)),
    *_for_each_group("resume", "resuming:check", 120, _RESUMING),
    *_for_each_group("searches", "searches:check", 120),
    Part("out-of-memory", "out_of_memory:check", needs=_RESUMING),
    *(
        Part(f"compile-{group}-{half}", "gradients:check_compiled", (group, half), 240, needs)
        for half in "12"
        for group, needs in _GROUPS.items()
    ),
    _timed("base", "speed:time_preset", "base"),
    _timed("base-compiled", "speed:time_preset", "base", "compile", seconds=240),
    _timed("plain-loop", "plain_loop:time_presets"),
    _timed("big", "speed:time_preset", "big"),
    _timed("decoding", "decoding:time_ours"),
    _timed("lora", "speed:time_lora", seconds=120, needs=_PRETRAINED),
    _timed("big-compiled", "speed:time_preset", "big", "compile", seconds=240),
    _timed("sockeye", "sockeye_peer:time_all", seconds=150, needs=("sockeye",)),
]


def main() -> None:
    names = [part.name for part in PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=gpu.__doc__)
    parser.add_argument(
        "--output", type=Path, required=True, help="the report, as JSON. It is written as the parts end"
    )
    parser.add_argument("--use-cpu", action="store_true", help="rehearse every part on the CPU, at a tiny size")
    parser.add_argument("--parts", nargs="+", choices=names, default=names, metavar="PART", help=", ".join(names))
    parser.add_argument(
        "--minutes", type=float, default=15, help="the limit of the whole check; those of the parts grow with it"
    )
    arguments = parser.parse_args()
    stretch = max(1, arguments.minutes / parser.get_default("minutes"))
    chosen = [part for part in PARTS if part.is_essential or part.name in arguments.parts]
    parts = [dataclasses.replace(part, seconds=part.seconds * stretch) for part in chosen]
    if arguments.use_cpu:
        # The first part rehearses the usual way of starting.
        parts = [dataclasses.replace(part, is_forked=not part.is_essential) for part in parts]
    try:
        report = Report(arguments.output, [part.name for part in parts], arguments.use_cpu)
    except OSError as error:
        parser.error(f"cannot write {arguments.output}: {error.strerror}")
    # So that the parts are ended too
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="sockeye-like-gpu-") as folder:
        run_parts(parts, Path(folder), report, 60 * arguments.minutes, arguments.use_cpu)
    report.print_summary()
    sys.exit(not report.has_passed)


if __name__ == "__main__":
    main()
