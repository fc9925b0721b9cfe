"""The evaluate command."""

from collections.abc import Sequence

from sockeye_like.config.commands import EvaluateSettings
from sockeye_like.config.reading import read_settings
from sockeye_like.runtime.process import run_command


def _evaluate(words: list[str]) -> None:
    settings = read_settings(EvaluateSettings, "evaluate", words)
    from sockeye_like.metrics.report import report
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.runtime.output import writing_lines

    with Logs(settings), writing_lines(None) as write:
        write(report(settings))


def main(words: Sequence[str] | None = None) -> None:
    run_command(_evaluate, words)


if __name__ == "__main__":
    main()
