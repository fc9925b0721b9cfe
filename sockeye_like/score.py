"""The score command."""

import contextlib
import os
from collections.abc import Sequence

from sockeye_like.config.decoding import EngineOptions
from sockeye_like.config.reading import input_paths, read_config
from sockeye_like.config.score import ScoreConfig
from sockeye_like.process import environment, keep_freed_memory, run_command

_CHUNK_PAIRS = 10_000


def _score(words: list[str]) -> None:
    config = read_config(ScoreConfig, "score", words)
    with contextlib.ExitStack() as stack:
        stack.enter_context(environment(config.env))
        from sockeye_like.data.chunks import in_chunks
        from sockeye_like.data.text import ParallelText
        from sockeye_like.devices import choose_device, using_device
        from sockeye_like.logs import Logs
        from sockeye_like.streams import check_not_an_input, progress_bar, writing_lines
        from sockeye_like.tasks.translation.opening import open_translator
        from sockeye_like.tasks.translation.scorer import score_pairs

        stack.enter_context(Logs(config)).write_to(None)
        device = choose_device(config)
        stack.enter_context(using_device(device, config.tf32, config.threads))
        checkpoints = () if config.checkpoint is None else (config.checkpoint,)
        engine = EngineOptions(models=(config.model,), checkpoints=checkpoints, dtype=config.dtype)
        translator = open_translator(engine, device)
        text = ParallelText(config.source, config.target, config.encoding)
        # Counting the lines of files also finds their faults, before any output is replaced.
        total = sum(1 for _ in text.pairs()) if all(map(os.path.isfile, (text.source, text.target))) else None
        check_not_an_input(config.output or "", input_paths(config))
        write = stack.enter_context(writing_lines(config.output))
        bar = stack.enter_context(progress_bar(total, config.quiet, config.output))
        for index, pairs in enumerate(in_chunks(text.pairs(), _CHUNK_PAIRS)):
            costs = score_pairs(translator, pairs, config, first_line=index * _CHUNK_PAIRS + 1)
            write(_line(config, pair, cost) for pair, cost in zip(pairs, costs, strict=True))
            bar.update(len(pairs))


def _line(config: ScoreConfig, pair: tuple[str, str], cost: float) -> str:
    score = f"{cost if config.score_type == 'neglogprob' else 0 - cost:.6f}"
    # A tab within the text would add a column.
    return score if config.output_type == "score" else "\t".join([score, *(" ".join(side.split()) for side in pair)])


def main(words: Sequence[str] | None = None) -> None:
    keep_freed_memory()
    run_command(_score, words)


if __name__ == "__main__":
    main()
