"""Measures any trainer's updates alike: some warm up, some run against the clock, and one under the profiler."""

import contextlib
import gc
import resource
import time
from collections.abc import Callable, Iterator

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.bench import Bench
from benchmarks.training import product_speed
from sockeye_like.device.devices import has_bfloat16


class _Measured(BaseException):
    """Ends a trainer without its last checkpoint."""


@contextlib.contextmanager
def measuring(
    bench: Bench, program: str, work: str, operations_a_token: float, note: str = ""
) -> Iterator[Callable[[float], None]]:
    """A case around a trainer, which calls the result after each update with that update's real target tokens."""
    with bench.case(", ".join(filter(None, (work, program, note)))) as figures:
        device, on_gpu = bench.device, not bench.is_rehearsal
        warm_up, timed = (5, 15) if on_gpu else (1, 2)
        half = torch.bfloat16 if has_bfloat16(device) else torch.float16 if on_gpu else torch.float32
        # An idle GPU takes a moment to raise its clock.
        peak = max(product_speed(device, half) for _ in range(20 if on_gpu else 1))
        figures |= {"program": program, "work": work, "matrix_peak_tflops": peak / 1e12}
        profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA][: 1 + on_gpu])
        tokens, moments = list[float](), list[float]()

        def updated(count: float) -> None:
            tokens.append(count)
            if len(tokens) in (warm_up, warm_up + timed, warm_up + timed + 1):
                torch.get_device_module(device).synchronize()
                moments.append(time.perf_counter())
            if len(tokens) == warm_up + timed:
                speed = float(sum(tokens[warm_up:])) / (moments[1] - moments[0])
                figures["tokens_an_update"] = round(float(sum(tokens[warm_up:])) / timed)
                figures.update(tokens_a_second=speed, share_of_peak=speed * operations_a_token / peak)
                figures["peak_memory_mb"] = _peak_memory(on_gpu) / 2**20
                profiler.start()
            if len(tokens) > warm_up + timed:
                profiler.stop()
                raise _Measured

        if on_gpu:
            # An earlier case's model would count towards the peak.
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        with contextlib.suppress(_Measured):
            yield updated
            raise AssertionError(f"The trainer ended after {len(tokens)} updates.")
        events = profiler.events()
        if on_gpu:
            kernels = [one for one in events if one.device_type == DeviceType.CUDA and not one.is_user_annotation]
        else:
            # A CPU has no kernels to count. Operators that call no others come nearest.
            kernels = [one for one in events if one.name.startswith("aten::") and not one.cpu_children]
        if not kernels:
            raise AssertionError("The profiler has seen no kernel.")
        figures["kernels_an_update"] = len(kernels)
        figures["host_waits_an_update"] = sum(one.name == "cudaStreamSynchronize" for one in events)
        busy_seconds = sum(one.time_range.elapsed_us() for one in kernels) / 1e6
        figures["share_of_time_in_kernels"] = busy_seconds * timed / (moments[1] - moments[0])


def _peak_memory(on_gpu: bool) -> int:
    return torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 2**10
