"""The evaluate command."""

import os
import sys

from sockeye_like.cli import Invocation
from sockeye_like.data.audio.corpora import files_of, is_manifest, read_manifest
from sockeye_like.metrics.comparison import Comparison
from sockeye_like.metrics.html_report import page
from sockeye_like.metrics.options import EvaluateSettings
from sockeye_like.storage.outputs import writing_bytes, writing_lines


def run(settings: EvaluateSettings, invocation: Invocation) -> None:
    invocation.guard.add_inputs([] if settings.hypotheses else [sys.stdin])
    for path in settings.references if settings.report and os.path.exists(settings.report) else ():
        if is_manifest(path, settings.encoding):
            recordings = read_manifest(path, settings.encoding, True, direction=(None, settings.target_lang))
            invocation.guard.add_inputs(files_of(recordings))
    with writing_lines(None) as write:
        comparison = Comparison(settings)
        write((comparison.for_people if sys.stdout.isatty() else comparison.for_programs)(settings.sentence))
        if settings.report:
            content = page(comparison).encode(errors="replace")
            with writing_bytes(settings.report, "--report") as write_page:
                write_page(content)
