"""Every private or deprecated call to torch, each with a public fallback: a removal costs speed, not the product."""

import contextlib
import copy
import functools
import importlib
import inspect
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

Model = TypeVar("Model", bound=nn.Module)


def has_jit_trace() -> bool:
    """torch 2.16 has no jit.trace. The fallback is torch.export, which the caller sets up."""
    jit = getattr(torch, "jit", None)
    # Without the switch for its optimizer, a trace could not resume exactly.
    return all(hasattr(jit, name) for name in ("trace", "TracerWarning", "optimized_execution"))


def jit_trace(model: nn.Module, example: tuple[Tensor, ...]) -> nn.Module:
    jit: Any = torch.jit
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        # A branch on a tensor's value would be frozen, and the run silently wrong. torch's own layers only check sizes.
        warnings.filterwarnings("always", category=jit.TracerWarning)
        warnings.filterwarnings("ignore", category=jit.TracerWarning, module=r"torch\.")
        # Activations that were kept between the graph's nodes would leave the heap full of holes, as large as they are.
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):
            # torch's check compares two runs, which dropout makes differ.
            traced = jit.trace(model, example, check_trace=False)
    if caught:
        first = caught[0]
        raise RuntimeError(f"{str(first.message).partition('. ')[0]} ({first.filename}, line {first.lineno})")
    return _JitTrace(traced)


class _JitTrace(nn.Module):
    def __init__(self, traced: nn.Module) -> None:
        super().__init__()
        self.traced = traced

    def forward(self, *inputs: Tensor) -> Any:
        # The optimizing executor specializes on each new shape, slowly, and its first runs round differently
        # from later ones, which an exact resume cannot allow.
        with torch.jit.optimized_execution(False):
            return self.traced(*inputs)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Sets torch.compile up for layers that are compiled one by one."""
    with (
        # Sizes that happen to be equal in the first batch would be compiled as one, and again once they differ.
        _patching("torch.fx.experimental._config", "use_duck_shape", False),
        # It would cut graphs at DDP's buckets, to overlap the exchange. Single layers do so anyway.
        _patching("torch._dynamo.config", "optimize_ddp", False),
        # Past this, code runs eagerly. T5 has four kinds of layer in one class, and each is compiled twice.
        _patching("torch._dynamo.config", "recompile_limit", 32),
    ):
        yield


def _patching(config_module: str, name: str, value: object) -> contextlib.AbstractContextManager[Any]:
    try:
        settings: Any = importlib.import_module(config_module)
    except ImportError:
        return contextlib.nullcontext()
    return settings.patch(name, value) if hasattr(settings, name) else contextlib.nullcontext()


def collectives_begun(group: Any) -> int:
    """How many collectives this process has queued in a process group, or 0 where torch does not tell."""
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return 0


@contextlib.contextmanager
def observing_collectives(call: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile `call` stands in for each collective of a process group, and gets the true method first.

    A dispatch mode would miss those inside a custom operator. Where torch has other names, none are seen.
    """
    kind, pattern = torch.distributed.ProcessGroup, r"_?(all_?(gather|reduce|to_?all)|reduce|broadcast|barrier)\w*"
    methods = {name: method for name, method in vars(kind).items() if re.fullmatch(pattern, name)}
    try:
        for name in methods:
            setattr(kind, name, functools.partialmethod(_with_method_first, call, getattr(kind, name)))
        yield
    finally:
        for name, method in methods.items():
            setattr(kind, name, method)


def _with_method_first(group: Any, call: Callable[..., Any], method: Any, /, *arguments: Any, **named: Any) -> Any:
    return call(method, group, *arguments, **named)


@contextlib.contextmanager
def observing_operators(note: Callable[[str, Sequence[Any], Any], None]) -> Iterator[None]:
    """`note` gets each operator's name, arguments and result, where torch tells. Compiled code runs eagerly."""
    try:
        from torch.utils._python_dispatch import TorchDispatchMode
    except ImportError:
        yield
        return

    class Observer(TorchDispatchMode):
        supports_higher_order_operators = True

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **kwargs or {})
            note(func.__name__.partition(".")[0], args, result)
            return result

    with torch.compiler.set_stance("force_eager"), cast(Any, Observer)():
        yield


def ddp_without_buffer_sync(module: nn.Module) -> DistributedDataParallel:
    """DDP that sends buffers once at the start, and not in each forward pass."""
    if "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters:
        settings: dict[str, Any] = {"forward_sync_buffers": False}
        return DistributedDataParallel(module, **settings)
    # As an argument, this would also skip the first sync.
    wrapped = DistributedDataParallel(module)
    wrapped.broadcast_buffers = False
    return wrapped


def step_if(optimizer: torch.optim.Optimizer, usable: Tensor) -> None:
    """Step the optimizer if `usable` is true.

    Fused Adam decides on the device, so the host need not wait to ask. So does an optimizer with `reads_found_inf`.
    """
    is_fused_adam = isinstance(optimizer, torch.optim.Adam) and all(
        group.get("fused") for group in optimizer.param_groups
    )
    if getattr(optimizer, "reads_found_inf", False) or (is_fused_adam and fused_step_can_skip(torch.optim.Adam)):
        vars(optimizer)["found_inf"] = usable.logical_not().float()
        try:
            optimizer.step()
        finally:
            vars(optimizer).pop("found_inf", None)
    elif usable:
        optimizer.step()


@functools.cache
def fused_step_can_skip(kind: Callable[..., torch.optim.Optimizer]) -> bool:
    """`found_inf` is how torch's GradScaler asks for a skip. If it were ignored nothing would fail, so try it out."""
    weight = torch.zeros(1)
    weight.grad = torch.ones(1)
    optimizer = kind([weight], fused=True)
    vars(optimizer)["found_inf"] = torch.ones(())
    optimizer.step()
    return not weight.any()


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def scaled_each(tensors: Sequence[Tensor], factor: Tensor) -> Sequence[Tensor]:
    """New tensors, in a few kernels for all if they are of one type."""
    if hasattr(torch, "_foreach_mul"):
        return torch._foreach_mul(list(tensors), factor.to(tensors[0].dtype))
    return [tensor * factor for tensor in tensors]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to everything inside nested tuples, lists and dictionaries."""
    try:
        from torch.utils._pytree import tree_map
    except ImportError:
        return _map_leaves(function, tree)
    return tree_map(function, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            found.append(leaf)
        return leaf

    map_leaves(note, tree)
    return found


def bytes_of(tree: Any) -> int:
    """Tied tensors count once, and a sharded one with all of its shards."""
    distinct = {
        id(tensor) if hasattr(tensor, "to_local") else (tensor.data_ptr(), tensor.shape): tensor
        for tensor in tensors_in(tree)
        if tensor.layout == torch.strided
    }
    return sum(tensor.numel() * tensor.element_size() for tensor in distinct.values())


def nodes_behind(tensors: Iterable[Tensor]) -> set[Any]:
    """The nodes of the autograd graph that has computed `tensors`."""
    pending: list[Any] = [tensor.grad_fn for tensor in tensors]
    seen: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update({key: _map_leaves(function, value) for key, value in tree.items()})
        return mapped
    if isinstance(tree, tuple | list):
        items = [_map_leaves(function, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(tree)


def is_view(tensor: Tensor) -> bool:
    """Where torch does not tell, the answer is yes."""
    return getattr(tensor, "_base", tensor) is not None


def stop_loader_processes(batches: Iterator[Any]) -> None:
    """A DataLoader's process that is stuck ignores torch's SIGTERM, and Python would wait for it at exit."""
    if shut_down := getattr(batches, "_shutdown_workers", None):
        shut_down()
    for process in getattr(batches, "_workers", ()):
        process.kill()
        process.join()


def may_have_forward_hooks(module: nn.Module) -> bool:
    """Where torch does not tell, the answer is yes: the caller then calls the module in the usual way."""
    return any(getattr(module, name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def hooks_of(module: nn.Module) -> list[Any]:
    """The hooks around its forward pass, as far as torch tells."""
    return [hook for name in ("_forward_hooks", "_forward_pre_hooks") for hook in getattr(module, name, {}).values()]


_HOOK_TABLES = [name for name in vars(nn.Module()) if name.endswith("_hooks")]


class ModuleChanges:
    """What a library has since done to a model's modules, to be undone and done again: classes, attributes, hooks."""

    def __init__(self, model: nn.Module) -> None:
        self._before = {module: (type(module), [set(table) for table in _tables(module)]) for module in model.modules()}
        self._after: dict[nn.Module, tuple[type, list[dict[Any, Any]]]] = {}

    def record(self) -> None:
        for module, (_, known) in self._before.items():
            tables = zip(_tables(module), known, strict=True)
            self._after[module] = type(module), [{k: v for k, v in new.items() if k not in old} for new, old in tables]

    def undo(self) -> None:
        for module, (_, added) in self._after.items():
            module.__class__ = self._before[module][0]
            for table, entries in zip(_tables(module), added, strict=True):
                for key in entries:
                    table.pop(key, None)

    def apply(self) -> None:
        """Hooks before the forward pass come before the module's own."""
        for module, (kind, added) in self._after.items():
            module.__class__ = kind
            for table, entries in zip(_tables(module), added, strict=True):
                table.update(entries)
                for key in reversed(entries) if table is vars(module)["_forward_pre_hooks"] else ():
                    table.move_to_end(key, last=False)

    def forget(self) -> None:
        """FSDP also keeps a table of its modules, and would refuse to take them a second time."""
        table = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
        for module in self._before:
            table.pop(module, None)


def _tables(module: nn.Module) -> list[Any]:
    return [vars(module), *(vars(module)[name] for name in _HOOK_TABLES)]


def cpu_has(feature: str) -> bool:
    """`feature` has torch's spelling, such as ``avx512_f``. Where nothing tells, the answer is no."""
    if hasattr(torch.cpu, "get_capabilities"):
        capabilities: Mapping[str, Any] = torch.cpu.get_capabilities()
        return bool(capabilities.get(feature))
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return feature in flags or feature.replace("_", "") in flags


@contextlib.contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Allows or forbids TensorFloat-32 in matrix products and cuDNN on a GPU.

    torch has an old switch, `allow_tf32`, and a new one, `fp32_precision`. Reading the old one raises while the two
    disagree, and parts of torch still read it. So both are set, and the new one is believed.
    """
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, RuntimeError):
            # The old switch is a view of this setting, and knows only its other two values.
            if torch.get_float32_matmul_precision() == "medium":
                undo.callback(torch.set_float32_matmul_precision, "medium")
        for old, new in ((matmul, [matmul]), (cudnn, [cudnn.conv, cudnn.rnn])):
            for setting in new:
                undo.callback(_restore_fp32_precision, setting, setting.fp32_precision)
            try:
                was_allowed = getattr(old, "allow_tf32", None)
            except RuntimeError:
                was_allowed = new[0].fp32_precision != "tf32"
            if was_allowed is not None:
                undo.callback(setattr, old, "allow_tf32", was_allowed)
                old.allow_tf32 = allowed
            for setting in new:
                setting.fp32_precision = "tf32" if allowed else "ieee"
        yield


def _restore_fp32_precision(backend: Any, found: str) -> None:
    """A value that was inherited from a wider setting goes on following that."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != found:
        backend.fp32_precision = found


def _onednn_operator(name: str) -> Any:
    return getattr(torch.ops.mkldnn, name, None) if torch.backends.mkldnn.is_available() else None


def onednn_linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """``states @ weight.T + bias`` through oneDNN, outside autograd."""
    product = _onednn_operator("_linear_pointwise")
    if product is None:
        return nn.functional.linear(states, weight, bias)
    return cast(Tensor, product(states, weight, bias, "none", [], ""))


def packed_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """oneDNN's product with a weight that is rearranged only once. For a few rows, that is most of the work."""
    pack, product = _onednn_operator("_reorder_linear_weight"), _onednn_operator("_linear_pointwise")
    if pack is None or product is None:
        return lambda states: nn.functional.linear(states, weight, bias)
    packed, overload = pack(weight), product.default
    return lambda states: overload(states, packed, bias, "none", [], "")


def with_int8_linear_layers(model: Model) -> Model:
    """A copy for decoding on a CPU, in eval mode."""
    with warnings.catch_warnings():
        # torch means to move this to another package, and says so at several levels.
        warnings.filterwarnings("ignore", message=r"(?s).*(quantiz|TypedStorage).*deprecated")
        try:
            from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

            # The layers that it swaps in are in train mode.
            return cast(Model, quantize_dynamic(model, {nn.Linear: per_channel_dynamic_qconfig}).eval())
        except (ImportError, AttributeError, RuntimeError):
            # The last two are what is left when the Python package outlives its kernels.
            model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is nn.Linear:
                setattr(parent, name, _Int8Linear(child))
    return model.eval()


def int8_weight_count(model: Any) -> int:
    """The weights of its quantized layers, which are no parameters."""
    layers = [layer for layer in model.modules() if hasattr(layer, "in_features")]
    return sum(layer.in_features * layer.out_features for layer in layers if not isinstance(layer, nn.Linear))


class _Int8Linear(nn.Module):
    """Stores int8 weights with a scale for each output, and multiplies in float32: as small, but not as fast."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = layer.weight.detach()
        self.scales = weight.abs().amax(1).clamp(min=torch.finfo(weight.dtype).tiny) / 127
        self.integers = (weight / self.scales[:, None]).round().to(torch.int8)
        self.bias, self.in_features, self.out_features = layer.bias, layer.in_features, layer.out_features

    def forward(self, states: Tensor) -> Tensor:
        output = nn.functional.linear(states, self.integers.to(states.dtype)) * self.scales
        return output if self.bias is None else output + self.bias
