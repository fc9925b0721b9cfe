"""A batch that does not fit must be cut before the first update, and again where memory runs out later."""

import contextlib
import gc
import re
import resource
from collections.abc import Iterator

import psutil
import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.corpus import Corpus, text_files
from benchmarks.gpu.tasks import train_with

_ROOM = 2**30
#: The feed-forward layer's activations take 32 KB a token, which for the whole batch is more than the room.
_SHAPE = {"num_layers": 1, "transformer_model_size": 16, "transformer_feed_forward_num_hidden": 2**13}


def check(bench: Bench) -> None:
    files = text_files(Corpus.write(bench.new_folder(), 2000, vocabulary_size=300).folder)
    usual = files | _SHAPE | {"decode_and_evaluate": 0, "use_cpu": bench.is_rehearsal}
    usual["batch_size"] = 4000 if bench.is_rehearsal else 20_000
    for execution in ("trace", "eager")[: 1 if bench.is_rehearsal else 2]:
        with bench.case(execution) as figures, contextlib.ExitStack() as limits:
            settings = usual | {"output": (folder := bench.new_folder()), "execution": execution}
            limits.enter_context(_little_memory(bench, _ROOM))
            train_with(**settings, max_updates=1)
            # As when another program takes its share. A CPU's pass is small already, and may just fit a quarter.
            rest = _ROOM // (5 if bench.is_rehearsal else 4)
            taking = [lambda _, rest=rest: limits.enter_context(_little_memory(bench, rest))]
            state = train_with(**settings, max_updates=3, checkpoint_interval=2, callbacks=taking)
            log = (folder / "log").read_text()
            figures["passes"] = int(re.findall(r"Passes: (\d+)", log)[0])
            figures["updates_done_again"] = log.count("ran out of memory")
            if figures["passes"] == 1 or not figures["updates_done_again"] or state.new_updates != 2:
                raise AssertionError(f"The batch was not cut to fit: {figures}, {state}")


@contextlib.contextmanager
def _little_memory(bench: Bench, room: int) -> Iterator[None]:
    """For this process alone."""
    gc.collect()
    with contextlib.ExitStack() as undo:
        if bench.is_rehearsal:
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            undo.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, hard))
        else:
            torch.cuda.empty_cache()
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)
        yield
