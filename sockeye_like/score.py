"""The score command."""

import contextlib
import logging
import math
import os
from collections.abc import Sequence

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.factors import SIDES
from sockeye_like.config.reading import input_paths, read_config
from sockeye_like.config.score import ScoreConfig
from sockeye_like.errors import UserError
from sockeye_like.process import environment, keep_freed_memory, run_command

logger = logging.getLogger("sockeye_like.score")

_CHUNK_PAIRS = 10_000


def _score(words: list[str]) -> None:
    config = read_config(ScoreConfig, "score", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(config.env))
        from sockeye_like.data.chunks import in_chunks
        from sockeye_like.data.parallel_text import ParallelText
        from sockeye_like.devices import choose_device, using_device
        from sockeye_like.logs import Logs
        from sockeye_like.streams import check_not_an_input, progress_bar, writing_lines
        from sockeye_like.tasks.translation.opening import open_translator
        from sockeye_like.tasks.translation.scorer import score_rows

        stack.enter_context(Logs(config)).write_to(None)
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        checkpoints = () if config.checkpoint is None else (config.checkpoint,)
        engine = EngineOptions(models=(config.model,), checkpoints=checkpoints, dtype=config.dtype)
        translator = open_translator(engine, device)
        factors = config.source_factors, config.target_factors
        _check_inputs(config, translator.shape.has_source, translator.codec.factor_counts)
        text = ParallelText(config.source or "", config.target, config.encoding, *factors, translator.tag_side)
        # Counting the lines of files also finds their faults, before any output is replaced.
        total = sum(1 for _ in text.rows()) if all(map(os.path.isfile, text.paths)) else None
        check_not_an_input(config.output or "", input_paths(config))
        write = stack.enter_context(writing_lines(config.output))
        log_probability, tokens = 0.0, 0
        with progress_bar(total, config.quiet, config.output) as bar:
            for index, rows in enumerate(in_chunks(text.rows(), _CHUNK_PAIRS)):
                results = score_rows(translator, rows, config, first_line=index * _CHUNK_PAIRS + 1)
                write(_line(config, row, [one.cost, *one.factor_costs]) for row, one in zip(rows, results, strict=True))
                log_probability += sum(one.log_probability for one in results)
                tokens += sum(one.tokens for one in results)
                bar.update(len(rows))
        if tokens:
            perplexity = math.exp(min(700, -log_probability / tokens))
            logger.info("Perplexity: %.3f over %d tokens, end symbols included.", perplexity, tokens)


def _check_inputs(config: ScoreConfig, has_source: bool, factor_counts: Sequence[int]) -> None:
    if has_source != bool(config.source):
        raise UserError("--source is required." if has_source else "A language model takes --target alone.")
    for side, count in zip(SIDES, factor_counts, strict=True):
        if (given := len(getattr(config, f"{side}_factors"))) != count:
            raise UserError(f"The model has {count} {side} factors, but --{side}-factors gives {given}.")


def _line(config: ScoreConfig, row: Sequence[str], costs: Sequence[float]) -> str:
    scores = [f"{cost if config.score_type == 'neglogprob' else 0 - cost:.6f}" for cost in costs]
    # A tab within the text would add a column.
    texts = [" ".join(side.split()) for side in row[not config.source : 2]]
    return "\t".join(scores if config.output_type == "score" else [scores[0], *texts])


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_score, words)


if __name__ == "__main__":
    main()
