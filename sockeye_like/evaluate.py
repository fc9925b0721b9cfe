"""The evaluate command."""

from collections.abc import Sequence

from sockeye_like.config.evaluate import EvaluateConfig
from sockeye_like.config.reading import read_config
from sockeye_like.process import run_command


def _evaluate(words: list[str]) -> None:
    config = read_config(EvaluateConfig, "evaluate", words)
    from sockeye_like.evaluation import report
    from sockeye_like.logs import Logs
    from sockeye_like.streams import writing_lines

    with Logs(config), writing_lines(None) as write:
        write(report(config))


def main(words: Sequence[str] | None = None) -> None:
    run_command(_evaluate, words)


if __name__ == "__main__":
    main()
