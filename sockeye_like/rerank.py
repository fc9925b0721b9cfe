"""The rerank command."""

import itertools
import json
import logging
from collections.abc import Sequence

from sockeye_like.config.commands import RerankSettings
from sockeye_like.config.reading import input_paths, read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.runtime.process import run_command

logger = logging.getLogger("sockeye_like.rerank")


def _rerank(words: list[str]) -> None:
    settings = read_settings(RerankSettings, "rerank", words)
    from sockeye_like.data.lines import read_lines
    from sockeye_like.metrics.reranking import reranked
    from sockeye_like.runtime.logs import Logs
    from sockeye_like.runtime.output import check_not_an_input, writing_lines

    check_not_an_input(settings.output or "", input_paths(settings))
    paths = settings.reference, settings.hypotheses
    rows = itertools.zip_longest(*(read_lines(path, settings.encoding) for path in paths))
    with Logs(settings), writing_lines(settings.output) as write:
        for number, (reference, line) in enumerate(rows, 1):
            if reference is None or line is None:
                shorter, longer = paths if reference is None else paths[::-1]
                raise UserError(f"{shorter} ends after {number - 1} lines, but {longer} goes on.")
            try:
                nbest = reranked(json.loads(line), reference.strip(), settings)
            except (ValueError, RecursionError) as error:
                cause = "it is not JSON" if isinstance(error, json.JSONDecodeError | RecursionError) else error
                raise UserError(
                    f"{paths[1]}, line {number}: {cause}. Give the output of translate --nbest-size."
                ) from error
            if settings.output_best:
                write([_best(nbest["translations"], reference.strip(), number, settings)])
            else:
                write([json.dumps(nbest, sort_keys=True)])


def _best(translations: Sequence[str], reference: str, line: int, settings: RerankSettings) -> str:
    best = next(iter(translations), "")
    if not best and settings.output_reference_instead_of_blank and reference:
        logger.warning("Line %d: the best translation is blank, so the reference is written.", line)
        return reference
    if not best and settings.output_best_non_blank and any(translations):
        logger.warning("Line %d: the best translation is blank, so a later one is written.", line)
        return next(filter(None, translations))
    return best


def main(words: Sequence[str] | None = None) -> None:
    run_command(_rerank, words)


if __name__ == "__main__":
    main()
