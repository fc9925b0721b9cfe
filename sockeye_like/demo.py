"""The demo command."""

from collections.abc import Sequence
from pathlib import Path

from sockeye_like.config.demo import DemoConfig
from sockeye_like.config.reading import read_config
from sockeye_like.process import keep_freed_memory, run_command


def _demo(words: list[str]) -> None:
    config = read_config(DemoConfig, "demo", words)
    from sockeye_like.demos.speech import show_speech
    from sockeye_like.demos.translation import show_translation

    (show_speech if config.task == "speech" else show_translation)(Path(config.output), config.max_updates)


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_demo, words)


if __name__ == "__main__":
    main()
