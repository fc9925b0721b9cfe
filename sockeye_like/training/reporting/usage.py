"""What this worker's process takes of its machine."""

import contextlib
import resource
import sys
import time

import torch


class Usage:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._since = time.monotonic(), time.process_time()

    def measure(self) -> dict[str, float]:
        """CPU use is the mean since the last call, with 100 for one core. Memory is the peak so far."""
        (wall, cpu), self._since = self._since, (time.monotonic(), time.process_time())
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        usage = {"cpu-percent": 100 * (self._since[1] - cpu) / max(1e-9, self._since[0] - wall), "memory-mb": peak}
        if self._device.type == "cuda":
            usage["gpu-memory-mb"] = torch.cuda.max_memory_allocated(self._device) / 2**20
            # torch asks NVIDIA's library for it, which is not always installed.
            with contextlib.suppress(Exception):
                usage["gpu-percent"] = torch.cuda.utilization(self._device)
        return usage
