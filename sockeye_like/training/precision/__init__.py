"""Mixed precision: choosing among autocast, half-precision weights and Apex, by the flags and the hardware."""

import logging

import torch

from sockeye_like.core.protocols import Job
from sockeye_like.device import cuda
from sockeye_like.device.devices import has_bfloat16
from sockeye_like.training.options import PrecisionOptions
from sockeye_like.training.precision import apex
from sockeye_like.training.precision.modes import Autocast, HalfShards, HalfWeights, Precision

logger = logging.getLogger(__name__)


def choose_precision(options: PrecisionOptions, device: torch.device, is_sharded: bool = False) -> Precision:
    if options.apex_amp:
        amp = apex.import_amp()
        apex.require_gpu(device)
        return apex.ApexO2(amp)
    dtype = _half_type(options, device) if options.amp else None
    if dtype is None:
        return Precision()
    kind = Autocast if options.amp_level != "O2" else HalfShards if is_sharded else HalfWeights
    return kind(device, dtype)


def within_range(precision: Precision, options: PrecisionOptions, job: Job) -> Precision:
    """Loss scaling saves only gradients. So where activations would overflow, float16 is used only on request."""
    if not (job.overflows_float16 and precision.is_float16 and options.amp and options.amp_dtype == "auto"):
        return precision
    logger.info("--amp: this GPU has no bfloat16 and the model overflows in float16, so training is in float32.")
    return Precision()


def _half_type(options: PrecisionOptions, device: torch.device) -> torch.dtype | None:
    if options.amp_dtype != "auto":
        return torch.bfloat16 if options.amp_dtype == "bfloat16" else torch.float16
    if has_bfloat16(device):
        return torch.bfloat16
    if cuda.is_gpu(device):
        return torch.float16
    logger.info(
        "--amp: this CPU has no bfloat16 instructions and half precision would be slower, so training is in float32. "
        "--amp-dtype forces a type."
    )
    return None
