"""The lexicon command."""

import sys
from collections.abc import Sequence

from sockeye_like.config.reading import read_settings
from sockeye_like.runtime.output_guard import OutputGuard
from sockeye_like.runtime.process import run_command
from sockeye_like.tasks.translation.inference_options import LexiconSettings


def _lexicon(words: list[str]) -> None:
    settings = read_settings(LexiconSettings, "lexicon", words)
    OutputGuard(settings, [sys.stdin] if settings.action == ("inspect",) else [])
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.tasks.translation.inference import read_model
    from sockeye_like.tasks.translation.lexicons import create, inspect

    with Logs(settings):
        model = read_model(settings.model, settings.languages, None)
        (inspect if settings.action == ("inspect",) else create)(settings, model)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_lexicon, words)


if __name__ == "__main__":
    main()
