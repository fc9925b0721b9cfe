"""The device's kernels: the CPU's, but they refuse what CUDA's refuse and report where CUDA's make the host wait."""

import contextlib
import functools
import weakref

import torch

from test.second_device import events
from test.second_device.backend import (
    CPU,
    CPU_KEYS,
    DEVICE,
    as_device,
    as_host,
    aten,
    is_on_device,
    map_nested,
    module,
    operator,
    point_at,
)

#: They only change how memory is seen.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "view_as_real", "view_as_complex", "is_set_to"}
#: They have no CPU kernel of their own, but their generic one would ask this device for parts that it lacks.
_TAKEN_WHOLE = {"copy_", "_convolution", "convolution_backward"}
#: The host needs their result, or its size.
_READ_BY_THE_HOST = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_INDEXING = {"index", "_index_put_impl_"}
#: From the list in the documentation of torch.use_deterministic_algorithms, those that sequence models meet
_NONDETERMINISTIC = {"_ctc_loss_backward", "nll_loss2d_forward", "reflection_pad1d_backward", "histc"}
#: LossCTC.cu sends both kinds of lengths and the labels' offsets to the GPU with a blocking copy each, in either pass.
COPIES_IN_CTC = 3

_library = torch.library.Library("aten", "IMPL")
_pinned = weakref.WeakSet()


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace != "aten" or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        base = name.partition(".")[0]
        if has_kernel(qualified, "CPU") or base in _TAKEN_WHOLE or base.startswith("_foreach_"):
            _library.impl(name, _kernel_for(base, operator(name)), "PrivateUse1")
    _library.impl("_pin_memory", _pin, "CPU")
    _library.impl("is_pinned", lambda tensor, device=None: tensor.untyped_storage() in _pinned, "CPU")
    # As between the CPU and CUDA, moving a module keeps its parameters, and so their ties and their optimizer.
    for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
        _library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, key)
    _register_sparse()


def refuse_a_mix(name, tensors):
    if not all(map(is_on_device, tensors)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {DEVICE} and the CPU")


def _kernel_for(name, op):
    if name in _VIEWS:
        return lambda *args, **kwargs: op.redispatch(CPU_KEYS, *args, **kwargs)
    if name == "resize_":
        return _resize
    return _copy if name == "copy_" else _Kernel(name, op)


class _Kernel:
    def __init__(self, name, op):
        self._name, self._op = name, op
        self._is_random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, *args, **kwargs):
        name, op = self._name, self._op
        if name in _NONDETERMINISTIC and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(f"{name} does not have a deterministic implementation")
        self._check_devices(args, kwargs)
        self._report(args, kwargs)
        originals = {}

        def to_host(value):
            if is_on_device(value):
                seen = as_host(value)
                originals[id(seen)] = value, seen
                return seen
            return CPU if isinstance(value, torch.device) else value

        def to_device(value):
            if not isinstance(value, torch.Tensor):
                return value
            if id(value) not in originals:
                return as_device(value)
            original = originals[id(value)][0]
            return original if original.shape == value.shape else point_at(original, value)

        # A Python number that stood for a tensor arrives as a number again, which only another overload takes.
        pairs = zip(op._schema.arguments, args, strict=False)
        if any(
            isinstance(value, int | float) and isinstance(argument.type, torch.TensorType) for argument, value in pairs
        ):
            op = op.overloadpacket
        with torch._C._AutoDispatchBelowADInplaceOrView():
            args, kwargs = map_nested(to_host, args), {key: map_nested(to_host, kwargs[key]) for key in kwargs}
            result = self._run(op, args, kwargs)
            if events.captured is not None and not name.startswith("empty"):
                events.captured.append(functools.partial(self._replay, op, args, kwargs, result))
            return map_nested(to_device, result)

    def _run(self, op, args, kwargs):
        with _drawing_on_the_device() if self._is_random else contextlib.nullcontext():
            return op(*args, **kwargs)

    def _replay(self, op, args, kwargs, earlier):
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for old, new in zip(_tensors(earlier), _tensors(self._run(op, args, kwargs)), strict=True):
                old.copy_(new)

    def _check_devices(self, args, kwargs):
        """A CPU tensor may be a scalar that is only read, or an index."""
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"Expected a generator of the same device, but {self._name} got the CPU's")
        if self._name in _INDEXING:
            refuse_a_mix(self._name, args[:1])
            args = args[2:]
        takes_scalars = self._name not in ("cat", "stack")
        written = _tensors(args[:1]) if self._name.endswith("_") and self._name not in _INDEXING else []
        read = [tensor for tensor in _tensors([args, list(kwargs.values())]) if tensor.ndim or not takes_scalars]
        refuse_a_mix(self._name, written + read)

    def _report(self, args, kwargs):
        name = self._name
        if name in _READ_BY_THE_HOST or (name == "repeat_interleave" and kwargs.get("output_size") is None):
            events.wait(name)
        elif name in ("_ctc_loss", "_ctc_loss_backward"):
            events.wait(name, COPIES_IN_CTC)
        elif name in _INDEXING:
            for index in _tensors(args[1]):
                if index.dtype == torch.bool or (index.is_cpu and index.ndim):
                    events.wait("a mask or a CPU tensor as an index")
        if not name.startswith("empty"):
            events.launch(name, self._op._schema.is_mutable)


def _tensors(nested):
    found = []
    map_nested(lambda leaf: isinstance(leaf, torch.Tensor) and found.append(leaf), nested)
    return found


@contextlib.contextmanager
def _drawing_on_the_device():
    of_the_host = torch.get_rng_state()
    torch.set_rng_state(module.generator.get_state())
    try:
        yield
    finally:
        module.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_the_host)


def _copy(target, source, non_blocking=False):
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    of_the_host = source if source.is_cpu else target
    # Even a copy that is called non-blocking may wait, unless the host's side is pinned.
    if of_the_host.is_cpu and not (non_blocking and of_the_host.is_pinned()):
        events.wait("a copy to the device" if source.is_cpu else "a copy to the host")
    events.launch("copy_", is_on_device(target))
    with torch._C._AutoDispatchBelowADInplaceOrView():
        into, out_of = (tensor if tensor.is_cpu else as_host(tensor) for tensor in (target, source))
        into.copy_(out_of)
    if events.captured is not None:
        events.captured.append(functools.partial(into.copy_, out_of))
    return target


def _resize(tensor, size, memory_format=None):
    return tensor if list(tensor.shape) == size else point_at(tensor, torch.empty(size, dtype=tensor.dtype))


def _pin(tensor, device=None):
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    _pinned.add(pinned.untyped_storage())
    return pinned


def _register_sparse():
    """As much of the CSR layout as a product with a dense matrix needs."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCsrCPU)
    for name in ("crow_indices", "col_indices", "values", "_nnz", "sparse_dim", "dense_dim"):
        _library.impl(name, functools.partial(operator(name).redispatch, keys), "SparseCsrPrivateUse1")

    def multiply(matrix, dense):
        refuse_a_mix("mm", [matrix, dense])
        events.launch("sparse mm", False)
        parts = map(as_host, (matrix.crow_indices(), matrix.col_indices(), matrix.values()))
        return as_device(aten.mm(torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False), as_host(dense)))

    _library.impl("mm", multiply, "SparseCsrPrivateUse1")
