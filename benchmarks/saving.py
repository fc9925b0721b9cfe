"""How long a checkpoint of 118 million parameters stalls training: in the background, and where a hook awaits it."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.harness import machine, print_table
from benchmarks.large_corpus import repeat
from sockeye_like.train import train
from sockeye_like.training.checkpoint.background import BackgroundWriter
from sockeye_like.training.checkpointer import Checkpointer

FLAGS = (
    "--num-layers 4 --transformer-model-size 1024 --transformer-feed-forward-num-hidden 4096 --batch-type sentence "
    "--batch-size 4 --checkpoint-interval 10 --max-updates 21 --decode-and-evaluate 0 --keep-last-params 1 "
    "--execution eager --use-cpu --quiet"
)


def stalls(words: list[str], **hooks: object) -> list[float]:
    """For each checkpoint but the last, which is always awaited: its save, and any later wait for that."""
    save, finish, seconds = Checkpointer.save_checkpoint, BackgroundWriter.finish, [0.0]

    def timed(method, is_new):
        def run(*arguments):
            seconds.extend([0.0] if is_new else [])
            start, result = time.perf_counter(), method(*arguments)
            seconds[-1] += time.perf_counter() - start
            return result

        return run

    with (
        mock.patch.object(Checkpointer, "save_checkpoint", timed(save, True)),
        mock.patch.object(BackgroundWriter, "finish", timed(finish, False)),
    ):
        train(words, **hooks)
    return seconds[1:-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with tokenized train.en and train.de")
    data, rows = parser.parse_args().data, []
    with tempfile.TemporaryDirectory() as temporary:
        _, source, _, target = map(str, repeat(data, 8, Path(temporary)))
        words = ["-s", source, "-t", target, "-vs", source, "-vt", target, *FLAGS.split(), "--overwrite-output"]
        for name, hooks in (("in the background", {}), ("awaited", {"checkpoint_callback": lambda _: None})):
            rows.append([name, f"{statistics.fmean(stalls([*words, '-o', f'{temporary}/model'], **hooks)):.2f}"])
    print(machine())
    print_table(["checkpoint", "seconds of stall"], rows)


if __name__ == "__main__":
    main()
