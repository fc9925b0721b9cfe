"""A batch that does not fit must end the run with advice, and the run must then resume with a smaller one."""

import contextlib
import gc
import resource
from collections.abc import Iterator

import psutil
import torch

from benchmarks.gpu.bench import Bench
from benchmarks.gpu.corpus import Corpus, text_files
from benchmarks.gpu.tasks import train_with
from sockeye_like import RunFailed

_ROOM = 2**30
#: The feed-forward layer's activations take 32 KB a token, which for the large batch is more than the room.
_SHAPE = {"num_layers": 1, "transformer_model_size": 16, "transformer_feed_forward_num_hidden": 2**13}
_SMALL, _LARGE = 64, 40_000


def check(bench: Bench) -> None:
    files = text_files(Corpus.write(bench.new_folder(), 2000, vocabulary_size=300).folder)
    usual = files | _SHAPE | {"decode_and_evaluate": 0, "use_cpu": bench.is_rehearsal}
    for execution in ("trace", "eager"):
        with bench.case(execution) as figures:
            settings = usual | {"output": bench.new_folder(), "execution": execution}
            train_with(**settings, batch_size=_SMALL, max_updates=1)
            with _little_memory(bench):
                try:
                    train_with(**settings, batch_size=_LARGE, max_updates=3)
                except RunFailed as error:
                    figures["message"] = str(error)
                if "Out of memory" not in figures.get("message", ""):
                    raise AssertionError("The large batch was not refused for its memory.")
                # The failed pass's tensors hang on its traceback. A user's resume is a new process.
                gc.collect()
                state = train_with(**settings, batch_size=_SMALL, max_updates=3)
            if (state.updates, state.new_updates) != (3, 2):
                raise AssertionError(f"The run did not go on from its checkpoint: {state}")


@contextlib.contextmanager
def _little_memory(bench: Bench) -> Iterator[None]:
    """For this process alone."""
    with contextlib.ExitStack() as undo:
        if bench.is_rehearsal:
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            undo.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + _ROOM, hard))
        else:
            torch.cuda.empty_cache()
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            torch.cuda.set_per_process_memory_fraction(_ROOM / torch.cuda.get_device_properties(0).total_memory)
        yield
