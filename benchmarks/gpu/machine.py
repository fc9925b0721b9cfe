"""What the check runs on."""

import os
import platform

import torch
from torch.cuda import nccl

from benchmarks.gpu.bench import Bench
from benchmarks.harness import machine
from sockeye_like.core.extras import installed_version
from sockeye_like.core.version import __version__
from sockeye_like.device import cuda
from sockeye_like.device.devices import has_bfloat16

_OLDEST_TORCH = "2.11"


def describe(bench: Bench) -> None:
    with bench.case("machine") as facts:
        facts |= {"host": machine(), "python": platform.python_version(), "sockeye_like": __version__}
        facts |= {name: installed_version(name) for name in ("transformers", "peft", "triton")}
        if torch.__version__ < _OLDEST_TORCH:
            raise RuntimeError(f"torch {_OLDEST_TORCH} or newer is needed, and this is {torch.__version__}.")
        device = bench.device
        if not (bench.is_rehearsal or cuda.is_gpu(device)):
            raise RuntimeError("torch finds no GPU. --use-cpu rehearses the check without one.")
        facts["has_bfloat16"] = has_bfloat16(device)
        if not bench.is_rehearsal:
            facts["gpus"] = list(map(cuda.device_name, cuda.gpus()))
            facts["gpu_memory_mb"] = torch.cuda.get_device_properties(device).total_memory // 2**20
            facts["cuda"] = torch.version.cuda
            facts["nccl"] = ".".join(map(str, nccl.version())) if torch.distributed.is_nccl_available() else None
            facts["variables"] = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
