"""The device itself: its memory, and the module that answers for it as ``torch.cuda`` does. Importing registers it."""

import contextlib

import torch
from torch.utils import backend_registration

from test.second_device import NAME, events

aten = torch.ops.aten
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
CPU = torch.device("cpu")


class Event:
    """It tells the time by the device's work: a millisecond for each kernel."""

    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    def record(self):
        self._kernels = events.launched

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed) or events.finished < end._kernels:
            raise RuntimeError("Both events must be timed, and completed before calculating elapsed time.")
        return float(end._kernels - self._kernels)


class DeviceModule(backend_registration._DummyBackendModule):
    def __init__(self):
        #: Apart from the CPU's, so that a run which forgets to seed it cannot repeat itself
        self.generator = torch.Generator()
        self.has_bfloat16 = True

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def is_bf16_supported(self, including_emulation=True):
        return self.has_bfloat16 or including_emulation

    def get_device_name(self, device=None):
        return "Simulated GPU"

    def device(self, device):
        return contextlib.nullcontext()

    def manual_seed(self, seed):
        self.generator.manual_seed(seed)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, new_state, device=None):
        self.generator.set_state(new_state)

    def max_memory_allocated(self, device=None):
        return 3 * 2**20

    def max_memory_reserved(self, device=None):
        return 4 * 2**20

    def memory_allocated(self, device=None):
        return 2**20

    memory_reserved = max_memory_reserved

    def mem_get_info(self, device=None):
        return 2**30, 2**31

    def get_per_process_memory_fraction(self, device=None):
        return 1.0

    def reset_peak_memory_stats(self, device=None):
        pass

    def empty_cache(self):
        pass

    def utilization(self, device=None):
        raise ModuleNotFoundError("As torch.cuda does without NVIDIA's management library")


module = DeviceModule()
module.Event = Event
backend_registration._setup_privateuseone_for_python_backend(NAME, module)
# A device that is written in Python has no thread of its own for the backward pass.
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device(NAME, 0)


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device == DEVICE


def point_at(tensor, source):
    """Make `tensor` show the memory of `source`, without changing the device of either."""
    memory = source.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), tensor.device, memory.nbytes())
    # Such a storage does not own its memory.
    storage.owner = memory
    layout = source.storage_offset(), source.shape, source.stride()
    aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, storage, *layout)
    return tensor


def as_host(tensor):
    if not tensor.numel():
        # A kernel may want to resize it.
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return point_at(torch.empty(0, dtype=tensor.dtype), tensor)


def as_device(tensor):
    return point_at(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def map_nested(function, value):
    """Several times as fast as torch's pytree, and every kernel goes through it."""
    if isinstance(value, list | tuple):
        return type(value)([map_nested(function, member) for member in value])
    return function(value)


def operator(name):
    """From a name such as ``sum.dim_IntList``."""
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")
