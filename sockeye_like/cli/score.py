"""The score command."""

import itertools
import logging
import math
import os
from collections.abc import Sequence

from sockeye_like.cli import Invocation
from sockeye_like.cli.file_sharing import file_job
from sockeye_like.cli.options import ScoreSettings
from sockeye_like.config.reading import input_paths
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.parallel_text import ParallelText, Row
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.loading import open_translator
from sockeye_like.inference.text.requests import Request, with_fields
from sockeye_like.inference.text.scorer import Scored, pair_as_row, score_rows
from sockeye_like.tokenizers.options import SIDES
from sockeye_like.tokenizers.prompts import Documents
from sockeye_like.tokenizers.unknown import UnknownTokens

logger = logging.getLogger(__name__)

_CHUNK_PAIRS = 10_000


def run(settings: ScoreSettings, invocation: Invocation) -> None:
    invocation.logs.write_to(None)
    checkpoints = () if settings.checkpoint is None else (settings.checkpoint,)
    engine = EngineOptions(
        models=(settings.model,), checkpoints=checkpoints, dtype=settings.dtype, languages=settings.languages
    )
    with file_job(settings, engine, invocation, input_paths(settings)) as job:
        translator = open_translator(engine, job.device)
        _check_inputs(settings, translator.shape.has_source, translator.tokenizers.factor_counts)
        factors = settings.source_factors, settings.target_factors
        text = ParallelText(settings.source or "", settings.target, settings.encoding, *factors, translator.tag_side)
        # Counting the lines of files also finds their problems, before any output is replaced.
        total = sum(1 for _ in text.rows()) if all(map(os.path.isfile, text.paths)) else None
        unknown = UnknownTokens(), UnknownTokens()

        def work(rows: Sequence[Row], first_line: int, _: object) -> tuple[list[str], list[float]]:
            scored = score_rows(translator, rows, settings.scoring, unknown, first_line)
            lines = [_line(settings, row, result) for row, result in zip(rows, scored, strict=True)]
            return lines, [sum(result.log_probability for result in scored), sum(result.tokens for result in scored)]

        documents = Documents()

        def filled(line: int, row: Row) -> Row:
            request = with_fields(Request(row[0], line), {}, translator.fields, documents)
            return pair_as_row(translator, request, row[1]) if translator.fields else row

        rows = map(filled, itertools.count(1), text.rows())
        log_probability, tokens = job.run(rows, total, _CHUNK_PAIRS, work, can_pause=False).sums or (0, 0)
        for path, counter in zip((text.source, text.target), unknown, strict=True):
            counter.report(path)
        if tokens:
            perplexity = math.exp(min(700, -log_probability / tokens))
            logger.info("Perplexity: %.3f over %d tokens, end symbols included.", perplexity, tokens)


def _check_inputs(settings: ScoreSettings, has_source: bool, factor_counts: Sequence[int]) -> None:
    if has_source != bool(settings.source):
        raise UserError("--source is required." if has_source else "A language model takes --target alone.")
    factors = settings.source_factors, settings.target_factors
    for side, count, files in zip(SIDES, factor_counts, factors, strict=True):
        if (given := len(files)) != count:
            raise UserError(f"The model has {count} {side} factors, but --{side}-factors gives {given}.")


def _line(settings: ScoreSettings, row: Sequence[str], scored: Scored) -> str:
    costs = scored.cost, *scored.factor_costs
    scores = [f"{cost if settings.score_type == 'neglogprob' else 0 - cost:.6f}" for cost in costs]
    # A tab within the text would add a column.
    texts = [" ".join(side.split()) for side in row[not settings.source : 2]]
    return "\t".join(scores if settings.output_type == "score" else [scores[0], *texts])
