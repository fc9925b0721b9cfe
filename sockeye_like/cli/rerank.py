"""The rerank command."""

import json
import logging
from collections.abc import Sequence

from sockeye_like.cli import Invocation
from sockeye_like.core.errors import UserError
from sockeye_like.data.tables.formats import read_plain_lines
from sockeye_like.metrics.options import RerankSettings
from sockeye_like.metrics.reranking import reranked
from sockeye_like.storage.lines import is_blank
from sockeye_like.storage.outputs import writing_lines

logger = logging.getLogger(__name__)


def run(settings: RerankSettings, _: Invocation) -> None:
    references = read_plain_lines(settings.reference, settings.encoding)
    lines = enumerate(read_plain_lines(settings.hypotheses, settings.encoding), 1)
    count = 0
    with writing_lines(settings.output) as write:
        for number, line in lines:
            # Even a blank source has a line of JSON, so a blank line here stands for nothing.
            if is_blank(line):
                continue
            if (reference := next(references, None)) is None:
                raise UserError(f"{settings.reference} ends after {count} lines, but {settings.hypotheses} goes on.")
            count += 1
            try:
                nbest = reranked(json.loads(line), reference.strip(), settings)
            except (ValueError, RecursionError) as error:
                cause = "it is not JSON" if isinstance(error, json.JSONDecodeError | RecursionError) else error
                raise UserError(
                    f"{settings.hypotheses}, line {number}: {cause}. Give the output of translate --nbest-size."
                ) from error
            if settings.output_best:
                write([_best(nbest["translations"], reference.strip(), number, settings)])
            else:
                write([json.dumps(nbest, sort_keys=True)])
        if not all(map(is_blank, references)):
            raise UserError(f"{settings.hypotheses} ends after {count} lines, but {settings.reference} goes on.")


def _best(translations: Sequence[str], reference: str, line: int, settings: RerankSettings) -> str:
    best = next(iter(translations), "")
    if not best and settings.output_reference_instead_of_blank and reference:
        logger.warning("Line %d: the best translation is blank, so the reference is written.", line)
        return reference
    if not best and settings.output_best_non_blank and any(translations):
        logger.warning("Line %d: the best translation is blank, so a later one is written.", line)
        return next(filter(None, translations))
    return best
