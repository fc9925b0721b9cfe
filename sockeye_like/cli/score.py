"""The score command."""

import contextlib
import logging
import math
import os
from collections.abc import Sequence

from sockeye_like.cli.options import ScoreSettings
from sockeye_like.config.reading import input_paths, read_settings
from sockeye_like.core.errors import UserError
from sockeye_like.inference.options import EngineOptions
from sockeye_like.process.lifecycle import environment, keep_freed_memory, run_command
from sockeye_like.storage.output_guard import OutputGuard
from sockeye_like.tokenizers.options import SIDES

logger = logging.getLogger(__name__)

_CHUNK_PAIRS = 10_000


def _score(words: list[str]) -> None:
    settings = read_settings(ScoreSettings, "score", words)
    guard = OutputGuard(settings)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(settings.device.env))
        from sockeye_like.cli.file_sharing import file_job
        from sockeye_like.data.text.parallel_text import ParallelText, Row
        from sockeye_like.inference.text.loading import open_translator
        from sockeye_like.inference.text.scorer import score_rows
        from sockeye_like.tokenizers.unknown import UnknownTokens

        job = stack.enter_context(file_job(settings, words, guard, input_paths(settings)))
        job.logs.write_to(None)
        checkpoints = () if settings.checkpoint is None else (settings.checkpoint,)
        engine = EngineOptions(
            models=(settings.model,), checkpoints=checkpoints, dtype=settings.dtype, languages=settings.languages
        )
        translator = open_translator(engine, job.device)
        factors = settings.source_factors, settings.target_factors
        _check_inputs(settings, translator.shape.has_source, translator.tokenizers.factor_counts)
        text = ParallelText(settings.source or "", settings.target, settings.encoding, *factors, translator.tag_side)
        # Counting the lines of files also finds their problems, before any output is replaced.
        total = sum(1 for _ in text.rows()) if all(map(os.path.isfile, text.paths)) else None
        unknown = UnknownTokens(), UnknownTokens()

        def work(rows: Sequence[Row], first_line: int, _: object) -> tuple[list[str], list[float]]:
            results = score_rows(translator, rows, settings.scoring, unknown, first_line)
            lines = [
                _line(settings, row, [one.cost, *one.factor_costs]) for row, one in zip(rows, results, strict=True)
            ]
            return lines, [sum(one.log_probability for one in results), sum(one.tokens for one in results)]

        log_probability, tokens = job.run(text.rows(), total, _CHUNK_PAIRS, work, engine).sums or (0, 0)
        for path, own in zip((text.source, text.target), unknown, strict=True):
            own.report(path)
        if tokens:
            perplexity = math.exp(min(700, -log_probability / tokens))
            logger.info("Perplexity: %.3f over %d tokens, end symbols included.", perplexity, tokens)


def _check_inputs(settings: ScoreSettings, has_source: bool, factor_counts: Sequence[int]) -> None:
    if has_source != bool(settings.source):
        raise UserError("--source is required." if has_source else "A language model takes --target alone.")
    for side, count, files in zip(
        SIDES, factor_counts, (settings.source_factors, settings.target_factors), strict=True
    ):
        if (given := len(files)) != count:
            raise UserError(f"The model has {count} {side} factors, but --{side}-factors gives {given}.")


def _line(settings: ScoreSettings, row: Sequence[str], costs: Sequence[float]) -> str:
    scores = [f"{cost if settings.score_type == 'neglogprob' else 0 - cost:.6f}" for cost in costs]
    # A tab within the text would add a column.
    texts = [" ".join(side.split()) for side in row[not settings.source : 2]]
    return "\t".join(scores if settings.output_type == "score" else [scores[0], *texts])


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_score, words)
