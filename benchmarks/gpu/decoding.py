"""The speed of beam search with ``translation/base``. Its weights are random, so outputs run to a set length."""

import time
from collections.abc import Callable, Sequence

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.speed import Preset
from sockeye_like import load

BEAM_SIZE = 5
#: Takes lines, a batch size and a number type. Returns the tokens that it wrote, and the seconds that it took.
Decoder = Callable[[Sequence[str], int, str], tuple[int, float]]


def output_length(bench: Bench) -> int:
    return 4 if bench.is_rehearsal else 28


def time_decoder(bench: Bench, program: str, preset: Preset, decode: Decoder) -> None:
    lines = preset.corpus.lines("train.src")
    for dtype in ("float32",) if bench.is_rehearsal else ("float32", "float16"):
        for batch_size, count in ((1, 2), (64, 64)) if bench.is_rehearsal else ((1, 16), (64, 512)):
            work = f"decoding at batch size {batch_size} in {dtype}"
            with bench.case(f"{work}, {program}") as figures:
                tokens, seconds = decode(lines[:count], batch_size, dtype)
                figures |= {"program": program, "work": work, "tokens_a_second": tokens / seconds}
                figures["tokens_a_sentence"] = tokens / count


def time_ours(bench: Bench) -> None:
    preset = Preset.read("base", bench)
    folder = preset.train(bench, max_updates=1, execution="eager", average_best=0)

    def decode(lines: Sequence[str], batch_size: int, dtype: str) -> tuple[int, float]:
        model = load(folder, dtype=dtype, use_cpu=bench.is_rehearsal)
        # The first round warms up.
        for _ in range(2):
            start = time.perf_counter()
            found = model.nbest(
                lines, 1, beam_size=BEAM_SIZE, batch_size=batch_size, max_output_length=output_length(bench)
            )
        return sum(len(best.tokens) for best, *_ in found), time.perf_counter() - start

    time_decoder(bench, "sockeye_like", preset, decode)
