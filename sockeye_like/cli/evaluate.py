"""The evaluate command."""

import os
import sys
from collections.abc import Sequence

from sockeye_like.config.reading import read_settings
from sockeye_like.metrics.options import EvaluateSettings
from sockeye_like.process.lifecycle import run_command
from sockeye_like.storage.output_guard import OutputGuard


def _evaluate(words: list[str]) -> None:
    settings = read_settings(EvaluateSettings, "evaluate", words)
    guard = OutputGuard(settings, [] if settings.hypotheses else [sys.stdin])
    from sockeye_like.data.audio.corpora import files_of, is_manifest, read_manifest
    from sockeye_like.metrics.comparison import Comparison
    from sockeye_like.metrics.html_report import page
    from sockeye_like.process.logs import Logs
    from sockeye_like.storage.outputs import writing_bytes, writing_lines

    for path in settings.references if settings.report and os.path.exists(settings.report) else ():
        if is_manifest(path, settings.encoding):
            guard.add_inputs(files_of(read_manifest(path, settings.encoding, needs_text=True)))
    with Logs(settings), writing_lines(None) as write:
        comparison = Comparison(settings)
        write((comparison.for_people if sys.stdout.isatty() else comparison.for_programs)(settings.sentence))
        if settings.report:
            content = page(comparison).encode(errors="replace")
            with writing_bytes(settings.report, "--report") as write_page:
                write_page(content)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_evaluate, words)
