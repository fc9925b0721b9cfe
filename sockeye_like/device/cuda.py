"""All that is done differently on a GPU. Given the CPU, each function does what suits that.

torch.cuda is reached only through `DEVICE_TYPE`, so that the tests can put a simulated device behind this same code.
"""

import contextlib
import ctypes.util
import os
import re
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.core.errors import first_line
from sockeye_like.device.torch_compat import allowing_tf32, map_leaves

DEVICE_TYPE = "cuda"
AUTOCAST_KEY = "AutocastCUDA"
_DEV, _PCI, _NVIDIA = Path("/dev"), Path("/sys/bus/pci/devices"), "0x10de"

Content = TypeVar("Content")


def _backend() -> Any:
    return torch.get_device_module(DEVICE_TYPE)


def is_gpu(device: torch.device) -> bool:
    return device.type == DEVICE_TYPE


def gpus() -> list[torch.device]:
    count = _backend().device_count() if _backend().is_available() else 0
    return [torch.device(DEVICE_TYPE, index) for index in range(count)]


def is_gpu_present() -> bool:
    """Whether this process is meant to have an NVIDIA GPU, whatever torch finds."""
    if not re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return False
    if (_DEV / "nvidiactl").exists():
        # A container has only the files of its own GPUs, and Slurm denies access to those of other jobs.
        return any(os.access(path, os.R_OK) for path in _DEV.glob("nvidia[0-9]*"))
    # The driver's library without its device files: its kernel module has not loaded, as after a kernel upgrade.
    vendors = (path.read_text().strip() for path in _PCI.glob("*/vendor"))
    return _NVIDIA in vendors and bool(ctypes.util.find_library("cuda"))


def why_unusable(gpu: torch.device | None = None) -> str | None:
    """torch's reason why it cannot compute on `gpu`, or on the first one."""
    try:
        torch.ones(1, device=gpu or DEVICE_TYPE).item()
    except (RuntimeError, AssertionError) as error:
        # A build without CUDA raises AssertionError.
        return first_line(error).rstrip(".")
    return None


def device_name(device: torch.device) -> str:
    return str(_backend().get_device_name(device)) if is_gpu(device) else device.type


def has_bfloat16(gpu: torch.device) -> bool:
    # torch answers for the current GPU.
    with _backend().device(gpu):
        return bool(_backend().is_bf16_supported(including_emulation=False))


def collective_backend(device: torch.device) -> str:
    return "NCCL" if is_gpu(device) else "gloo"


def as_current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes `device` the current GPU. A new thread starts with the first one."""
    return _backend().device(device) if is_gpu(device) else contextlib.nullcontext()


@contextlib.contextmanager
def using(device: torch.device, tf32: bool) -> Iterator[None]:
    """Sets torch up for the length of a command."""
    if not is_gpu(device):
        yield
        return
    with as_current(device), allowing_tf32(tf32), without_cudnn_attention(device), warnings.catch_warnings():
        # torch never packs a recurrent layer's bfloat16 weights for cuDNN, so its advice to do so cannot be followed.
        warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")
        yield


class _CudnnAttentionOff:
    """The switch is one for all threads, so the first to come turns it off and the last to go puts it back."""

    def __init__(self) -> None:
        self._lock, self._users, self._was_on = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_on = torch.backends.cuda.cudnn_sdp_enabled()
                torch.backends.cuda.enable_cudnn_sdp(False)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                torch.backends.cuda.enable_cudnn_sdp(self._was_on)


_cudnn_attention_off = _CudnnAttentionOff()


def without_cudnn_attention(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """On recent GPUs torch prefers cuDNN's attention in half precision, which builds a plan for every new shape.

    Nearly each batch and each decoding step has one. The flash and memory-efficient kernels need no plan.
    """
    return _cudnn_attention_off if is_gpu(device) else contextlib.nullcontext()


def recurrent_layers_follow_autocast(device: torch.device) -> Callable[[], None]:
    """Makes recurrent layers run in autocast's type, until the result is called.

    Under autocast cuDNN's recurrent layers run in float16 even where bfloat16 was chosen, and then no loss scale keeps
    their gradients from underflowing. On a CPU, torch hands an LSTM to oneDNN before it knows the type, and fails if
    the processor lacks that. As a rule of the dispatcher, this holds in a trace and in a user's model too.
    """
    libraries, key = [torch.library.Library("aten", "IMPL")], AUTOCAST_KEY if is_gpu(device) else "AutocastCPU"
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        # The second overload is for packed sequences.
        for overload in ("input", "data"):
            operator = getattr(getattr(torch.ops.aten, name), overload)
            libraries[0].impl(operator, _in_autocast_type(operator, device.type), key)
    # torch takes a library's kernels back when the library is dropped.
    return libraries.clear


def _in_autocast_type(operator: Callable[..., Any], device_type: str) -> Callable[..., Any]:
    def cast(value: Any) -> Any:
        is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype(device_type)) if is_eligible else value

    def run(*arguments: Any) -> Any:
        arguments = map_leaves(cast, arguments)
        with torch.autocast(device_type, enabled=False):
            return operator(*arguments)

    return run


def pinned(content: Content, device: torch.device) -> Content:
    """Pins a tensor or a batch on its way to `device`. A copy from pageable memory may wait for all earlier work."""
    if not is_gpu(device):
        return content
    # Each thread has its own current GPU, and pinning would otherwise take memory on the first.
    with as_current(device):
        result: Content = content.pin_memory()  # type: ignore[attr-defined]
    return result


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Does ``tensor.to(device)`` without making the host wait."""
    return pinned(tensor, device).to(device, non_blocking=True) if tensor.is_cpu else tensor.to(device)


def indices(values: Sequence[int] | NDArray[np.integer], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, np.int64))
    return tensor if device.type == "cpu" else send(tensor, device)


def fetch(*tensors: Tensor) -> list[NDArray[Any]]:
    """Returns the tensors as arrays, with one wait for all. Whole numbers must fit the 53 bits of a double."""
    if tensors[0].is_cpu:
        return [tensor.numpy() for tensor in tensors]
    parts = (
        torch.cat([tensor.flatten().double() for tensor in tensors]).cpu().split([tensor.numel() for tensor in tensors])
    )
    return [part.view(tensor.shape).to(tensor.dtype).numpy() for part, tensor in zip(parts, tensors, strict=True)]


class Stopwatch:
    """Times a stretch of the device's work. The host may have queued all of it long before a GPU begins."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._stop = self._now()

    def start(self) -> None:
        self._start = self._now()

    def stop(self) -> None:
        self._stop = self._now()

    def seconds(self) -> float:
        """Call it only once the host has waited for that work."""
        return float(self._start.elapsed_time(self._stop) / 1000 if is_gpu(self._device) else self._stop - self._start)

    def _now(self) -> Any:
        if not is_gpu(self._device):
            return time.perf_counter()
        event = _backend().Event(enable_timing=True)
        with as_current(self._device):
            event.record()
        return event


class GraphPool:
    """Captures CUDA graphs that share their memory. So what one returns is valid only until any is replayed."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu, self._stream, self._pool = gpu, _backend().Stream(gpu), _backend().graph_pool_handle()

    def capture(self, work: Callable[[], Content]) -> tuple[Callable[[], None], Content]:
        """Returns a function that replays `work`, and what that fills. The random state is left as it was."""
        backend, graph = _backend(), _backend().CUDAGraph()
        backend.synchronize(self._gpu)
        # torch's own context does not put the stream back after a capture that has failed.
        with restoring_random_state([self._gpu]), backend.stream(self._stream):
            # Compiling, tuning kernels and setting up cuBLAS must all be over before a capture.
            work()
            try:
                # The loader's threads may pin memory meanwhile.
                with backend.graph(graph, self._pool, self._stream, "thread_local"):
                    result = work()
            except Exception:
                # The generator refuses to draw until some capture has come to its end.
                with backend.graph(backend.CUDAGraph(), None, self._stream, "thread_local"):
                    torch.zeros(1, device=self._gpu)
                raise
        return graph.replay, result


def seed(device: torch.device, value: int) -> None:
    """Seeds the CPU's generator, and that of the current GPU if `device` is one."""
    torch.default_generator.manual_seed(value)
    if is_gpu(device):
        _backend().manual_seed(value)


def restoring_random_state(devices: Iterable[torch.device]) -> contextlib.AbstractContextManager[Any]:
    """Restores the generators of the CPU and of those devices that are GPUs."""
    return torch.random.fork_rng([device for device in set(devices) if is_gpu(device)], device_type=DEVICE_TYPE)


@contextlib.contextmanager
def repeatable_cublas() -> Iterator[None]:
    """Gives cuBLAS a fixed workspace, which torch's notes on cuDNN's recurrent layers ask for."""
    with contextlib.ExitStack() as undo:
        if "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
            undo.callback(os.environ.pop, "CUBLAS_WORKSPACE_CONFIG")
        yield


def device_for_ctc(device: torch.device) -> torch.device:
    """CUDA has no deterministic gradient for CTC, and torch raises if one is asked for."""
    return torch.device("cpu") if torch.are_deterministic_algorithms_enabled() else device


def peak_memory(device: torch.device) -> int:
    """The most bytes that were allocated on a GPU, and 0 for the CPU."""
    return int(_backend().max_memory_allocated(device)) if is_gpu(device) else 0


class MemoryGauge:
    """A GPU's memory in bytes, with the methods of `memory.Gauge`. The allocator knows it without asking the GPU."""

    def __init__(self, gpu: torch.device) -> None:
        self._gpu = gpu
        _backend().reset_peak_memory_stats(gpu)

    @property
    def peak(self) -> int:
        return peak_memory(self._gpu)

    def look(self) -> None:
        """The allocator keeps the peak by itself."""

    def in_use(self) -> int:
        return int(_backend().memory_allocated(self._gpu))

    def available(self) -> int:
        return free_memory(self._gpu)


def free_memory(gpu: torch.device) -> int:
    return memory_for_tensors(gpu)[1] - int(_backend().memory_allocated(gpu))


def memory_for_tensors(gpu: torch.device) -> tuple[int, int, int]:
    """The most bytes that torch's allocator has held, the most that it could hold now, and the GPU's size."""
    free, total = _backend().mem_get_info(gpu)
    allowed = int(total * _backend().get_per_process_memory_fraction(gpu))
    return _backend().max_memory_reserved(gpu), min(allowed, free + _backend().memory_reserved(gpu)), total


def release_cached_memory(device: torch.device) -> None:
    if is_gpu(device):
        _backend().empty_cache()


def utilization(gpu: torch.device) -> float | None:
    """The GPU's load in percent. torch asks NVIDIA's management library, which is not always installed."""
    try:
        return float(_backend().utilization(gpu))
    except Exception:
        return None
