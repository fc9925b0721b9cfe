"""The demo command."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.reading import read_settings
from sockeye_like.demos.options import DemoSettings
from sockeye_like.process.lifecycle import keep_freed_memory, run_command


def _demo(words: list[str]) -> None:
    settings = read_settings(DemoSettings, "demo", words)
    importlib.import_module(f"sockeye_like.demos.{settings.task}").show(Path(settings.output), settings.max_updates)


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_demo, words)


if __name__ == "__main__":
    main()
