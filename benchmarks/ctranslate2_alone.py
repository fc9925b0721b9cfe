"""Prints the seconds that CTranslate2 takes for a file, then its output. Beside torch's threads it would be slower.

Usage: ``python -m benchmarks.ctranslate2_alone MODEL FILE BATCH_SIZE DTYPE``
"""

import os
import sys
import time
from pathlib import Path

import ctranslate2


def main(model: str, source: str, batch_size: str, dtype: str) -> None:
    translator = ctranslate2.Translator(model, compute_type=dtype, intra_threads=len(os.sched_getaffinity(0)))
    lines, start = [line.split() for line in Path(source).read_text().splitlines()], time.perf_counter()
    results = translator.translate_batch(lines, max_batch_size=int(batch_size), beam_size=5)
    print(time.perf_counter() - start, *(" ".join(result.hypotheses[0]) for result in results), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
