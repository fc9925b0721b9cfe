"""The lexicon command."""

import sys
from collections.abc import Sequence

from sockeye_like.cli.options import LexiconSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.process.lifecycle import run_command
from sockeye_like.storage.output_guard import OutputGuard


def _lexicon(words: list[str]) -> None:
    settings = read_settings(LexiconSettings, "lexicon", words)
    OutputGuard(settings, [sys.stdin] if settings.action == ("inspect",) else [])
    from sockeye_like.cli.lexicon_actions import create, inspect
    from sockeye_like.inference.text.loading import read_model
    from sockeye_like.process.logs import Logs

    with Logs(settings):
        model = read_model(settings.model, settings.languages)
        (inspect if settings.action == ("inspect",) else create)(settings, model)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_lexicon, words)
