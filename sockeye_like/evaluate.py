"""The evaluate command."""

import sys
from collections.abc import Sequence

from sockeye_like.config.commands import EvaluateSettings
from sockeye_like.config.reading import input_paths, read_settings
from sockeye_like.runtime.process import run_command


def _evaluate(words: list[str]) -> None:
    settings = read_settings(EvaluateSettings, "evaluate", words)
    from sockeye_like.metrics.comparison import Comparison
    from sockeye_like.metrics.html_report import page
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.runtime.output import check_not_an_input, writing_bytes, writing_lines

    check_not_an_input(settings.report or "", input_paths(settings), "--report")
    with Logs(settings), writing_lines(None) as write:
        comparison = Comparison(settings)
        write((comparison.for_people if sys.stdout.isatty() else comparison.for_programs)(settings.sentence))
        if settings.report:
            content = page(comparison).encode(errors="replace")
            with writing_bytes(settings.report, "--report") as write_page:
                write_page(content)


def main(words: Sequence[str] | None = None) -> None:
    run_command(_evaluate, words)


if __name__ == "__main__":
    main()
