"""Fully sharded data parallelism: each worker holds a share of the weights, the gradients and the optimizer state.

Between two passes the model is a plain module, and its parameters hold this worker's rows. So the optimizer, the
moving average and loss scaling need to know nothing of sharding. FSDP2 is in the model only for a pass.
"""

import collections
import contextlib
import functools
import math
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from sockeye_like.core.errors import OutOfMemory, UserError
from sockeye_like.core.protocols import Job
from sockeye_like.device import cuda, torch_compat
from sockeye_like.process.lifecycle import release_freed_memory
from sockeye_like.storage.weights import Weights, on_cpu
from sockeye_like.training.distributed.parallelism import COMPRESSED_TYPES, ParameterUse
from sockeye_like.training.distributed.process_group import COLLECTIVE_TIMEOUT
from sockeye_like.training.distributed.shards import as_sharded, local_rows
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.memory import Forward, layers_to_shard, replacing_forwards
from sockeye_like.training.optim.optimizers import OptimizerState, clip_by, parameters_of
from sockeye_like.training.optim.options import OptimizerOptions
from sockeye_like.training.options import ExecutionOptions
from sockeye_like.training.precision.modes import Precision, norms_with_statistics

#: These step each number by itself, so a worker's rows are all that they need.
_ELEMENTWISE = ("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD")


class FullySharded:
    """A `Parallelism`. Rank zero starts with the whole weights, and holds them again to validate and to save."""

    is_replicated = False

    def __init__(self, workers: Workers, options: ExecutionOptions) -> None:
        self._workers, self._reduced_as = workers, COMPRESSED_TYPES.get(options.gradient_compression, torch.float32)
        self.mesh = _mesh(workers, options.hybrid_shard)
        self._shard_group = self.mesh.get_group(self.mesh.ndim - 1)
        #: For each of the model's parameters: where the model has it, and FSDP's parameter with the same memory
        self._places = collections.defaultdict[Tensor, list[tuple[nn.Module, str]]](list)
        self._sharded: dict[Tensor, DTensor] = {}
        self._branching: _Branching | None = None
        #: Whether whole weights have been freed since the last pass
        self._has_gathered = True
        self._waits: list[cuda.Stopwatch] = []
        self._is_in_update = False
        self._undo = contextlib.ExitStack()

    @property
    def description(self) -> str:
        text = f"FSDP over {cuda.collective_backend(self._workers.device)}, in {self._shard_group.size()} shards"
        return f"{text} on each of {self.mesh.size(0)} machines" if self.mesh.ndim > 1 else text

    def place(self, job: Job, precision: Precision) -> None:
        self._precision = precision
        self._policy = MixedPrecisionPolicy(precision.weight_type, self._reduced_as, cast_forward_inputs=False)
        model = self._model = job.task.model
        self._job = job
        self._workers.on_all_ranks(functools.partial(_check, job, self._workers.is_rank_zero))
        real = {
            parameter: nn.Parameter(torch.empty(0), parameter.requires_grad)
            for parameter in model.parameters()
            if parameter.is_meta
        }
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
                self._places[real.get(parameter, parameter)].append((module, name))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, self._from_rank_zero(buffer))
        self._put_in(lambda parameter: parameter)
        norms = norms_with_statistics(model) if precision.weight_type else []
        self._plain_forwards = {norm: vars(norm).get("forward") for norm in norms}
        # Hooks would not do, since activation checkpointing calls a layer's forward method without them.
        widening = {norm: functools.partial(_with_widened_weights, norm, norm.forward) for norm in norms}
        self._undo.enter_context(replacing_forwards(widening))
        self._changes, units = torch_compat.ModuleChanges(model), [*layers_to_shard(model), model]
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                # Packing them for cuDNN would part its weights from the memory that FSDP gathers into.
                vars(module)["flatten_parameters"] = lambda: None
        members = [self._shard(unit) for unit in units]
        if job.may_skip_parameters:
            places = [{parameter: self._places[parameter][0] for parameter in unit_members} for unit_members in members]
            self._branching = _Branching(dict(zip(units, places, strict=True)), self._workers)
        self._changes.record()
        self._set_fsdp_aside()
        if job.custom_optimizer:
            state = job.custom_optimizer.optimizer.state
            for owner, values in state.items():
                state[owner] = {key: self._local_part(value, owner) for key, value in values.items()}

    def release(self, has_failed: bool) -> None:
        """A user's model gets its shapes back, on the CPU. After a failure the other workers' rows are out of reach."""
        self._changes.forget()
        self._undo.close()
        if not self._job.returns_model:
            return
        for parameter, sharded in self._sharded.items():
            if has_failed:
                parameter.data = torch.full(sharded.shape, math.nan, dtype=sharded.dtype)
            else:
                parameter.data = self._whole(parameter).cpu()
        self._model.cpu()

    def wrap(self, module: nn.Module) -> nn.Module:
        return module

    def abandon_update(self) -> None:
        """Gradients may be left on gathered weights, and go with the next pass that is dropped."""
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise OutOfMemory("Out of memory. With torch 2.13 or newer, --parallel fsdp would go on in smaller passes.")
        with self.backward_pass(synchronize=False):
            cast(FSDPModule, self._model).reset_iter_state()
        for sharded in self._sharded.values():
            sharded.grad = None
        if self._branching:
            self._branching.calls.clear()

    @contextlib.contextmanager
    def backward_pass(self, synchronize: bool) -> Iterator[None]:
        """Each pass reduces its gradients among the shards, or every worker would hold all of them."""
        if self._has_gathered:
            self._has_gathered = False
            release_freed_memory()
        if not self._is_in_update:
            self._waits.clear()
        self._is_in_update = not synchronize
        self._changes.apply()
        self._put_in(self._sharded.__getitem__)
        try:
            cast(FSDPModule, self._model).set_requires_all_reduce(synchronize or self.mesh.ndim == 1)
            yield
        finally:
            self._set_fsdp_aside()
        if synchronize:
            self._take_gradients()

    def backward(self, loss: Tensor, synchronize: bool) -> None:
        if self._branching:
            self._branching.backward(loss)
        else:
            loss.backward()
        # FSDP learns of a backward pass only through outputs that it can find. Otherwise the weights stay gathered.
        if not all(isinstance(parameter, DTensor) for parameter in self._model.parameters()):
            raise UserError("--parallel fsdp needs the model to return tensors, or containers of them. Use ddp.")

    def seconds_waited(self) -> float:
        """Only the waits for weights in the forward passes. No public hook surrounds those of a backward pass."""
        return sum(wait.seconds() for wait in self._waits)

    def clip_gradients(self, parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
        norm = self._gradient_norm(parameters, options.gradient_norm_order)
        clip_by(norm, parameters, options)
        return norm

    @contextlib.contextmanager
    def whole_on_rank_zero(self) -> Iterator[None]:
        rows = {parameter: parameter.data for parameter in self._sharded}
        self._make_room()
        try:
            for parameter in self._sharded:
                whole = self._whole(parameter)
                if self._workers.is_rank_zero:
                    parameter.data = whole
            with replacing_forwards(self._plain_forwards):
                yield
        finally:
            for parameter, shard in rows.items():
                parameter.data = shard

    def local_weights(self, model: nn.Module, copy: bool) -> Weights:
        state = model.state_dict(keep_vars=True)
        parts = {
            tensor: self._as_part(tensor.detach().clone() if copy else tensor.detach(), tensor)
            for tensor in state.values()
        }
        return {name: parts[tensor] for name, tensor in state.items()}

    def gathered(self, weights: Weights) -> Weights:
        whole: dict[Tensor, Tensor] = {}
        self._make_room()
        for part in dict.fromkeys(weights.values()):
            tensor = cast(DTensor, part.to(self._workers.device)).full_tensor() if isinstance(part, DTensor) else part
            if self._workers.is_rank_zero:
                whole[part] = tensor.cpu()
        return on_cpu({name: whole[part] for name, part in weights.items()}) if self._workers.is_rank_zero else {}

    def load_weights(self, model: nn.Module, weights: Weights) -> None:
        state = model.state_dict(keep_vars=True)
        model.load_state_dict(self._local_parts(weights, lambda name: state.get(name)))

    def optimizer_state(self, optimizer: Optimizer) -> OptimizerState:
        parameters = parameters_of(optimizer)
        return {
            index: {key: self._as_part(value, parameters[index]) for key, value in values.items()}
            for index, values in optimizer.state_dict()["state"].items()
        }

    def load_optimizer_state(self, optimizer: Optimizer, state: OptimizerState) -> None:
        parameters, local = parameters_of(optimizer), collections.defaultdict[int, dict[str, Any]](dict)
        flat = {(index, key): value for index, values in state.items() for key, value in values.items()}
        for (index, key), value in self._local_parts(flat, lambda place: parameters[place[0]]).items():
            local[index][key] = value
        optimizer.load_state_dict(optimizer.state_dict() | {"state": local})

    def _shard(self, unit: nn.Module) -> list[Tensor]:
        """Returns the parameters that no earlier unit has taken. Only these are whole on every worker, for now."""
        members: list[Tensor] = [parameter for parameter in unit.parameters() if not isinstance(parameter, DTensor)]
        for parameter in members:
            parameter.data = self._from_rank_zero(parameter)
        if self._job.needs_checked_trace:
            unit.register_forward_hook(_without_views)
        # The loss uses the output layer after the forward pass.
        stays_whole = unit is self._model or self._job.loss_reads_layers
        fully_shard(unit, mesh=self.mesh, mp_policy=self._policy, reshard_after_forward=not stays_whole)
        unit.register_forward_pre_hook(torch.compiler.disable(self._start_waiting), prepend=True)
        unit.register_forward_pre_hook(torch.compiler.disable(self._stop_waiting))
        # FSDP adds its last hooks when it first gathers, and they too must be recorded.
        cast(FSDPModule, unit).unshard()
        cast(FSDPModule, unit).reshard()
        for parameter in members:
            self._sharded[parameter] = getattr(*self._places[parameter][0])
            parameter.data = self._sharded[parameter].to_local().detach()
        return members

    def _start_waiting(self, *_: Any) -> None:
        self._waits.append(cuda.Stopwatch(self._workers.device))

    def _stop_waiting(self, *_: Any) -> None:
        self._waits[-1].stop()

    def _make_room(self) -> None:
        self._has_gathered = True
        release_freed_memory()

    def _from_rank_zero(self, tensor: Tensor) -> Tensor:
        sent = on_cpu({"": tensor})[""] if self._workers.is_rank_zero else tensor
        return self._workers.broadcast(sent).to(self._workers.device).contiguous()

    @torch.no_grad()
    def _whole(self, parameter: Tensor) -> Tensor:
        return self._sharded[parameter].full_tensor()

    def _put_in(self, choose: Callable[[Tensor], Tensor]) -> None:
        for parameter, places in self._places.items():
            for module, name in places:
                setattr(module, name, choose(parameter))

    def _set_fsdp_aside(self) -> None:
        self._changes.undo()
        self._put_in(lambda parameter: parameter)

    def _take_gradients(self) -> None:
        unused = self._branching.use.unused_everywhere() if self._branching else ()
        for parameter, sharded in self._sharded.items():
            gradient, sharded.grad = sharded.grad, None
            # FSDP may move the rows in its first pass.
            parameter.data = sharded.to_local().detach()
            if isinstance(gradient, DTensor) and parameter not in unused:
                parameter.grad = gradient.to_local()
        if self._precision.is_float16:
            # An overflow on one worker must lower the loss scale on all.
            spoiler = 0 * self._gradient_norm(list(self._sharded), math.inf)
            for gradient in _gradients_of(list(self._sharded))[:1]:
                gradient.add_(spoiler)

    def _gradient_norm(self, parameters: Sequence[Tensor], order: float) -> Tensor:
        norms = torch.zeros(self._shard_group.size(), device=self._workers.device)
        norms[self._shard_group.rank()] = nn.utils.get_total_norm(_gradients_of(parameters), order)
        dist.all_reduce(norms, group=self._shard_group)
        norm: Tensor = torch.linalg.vector_norm(norms, order)
        return norm

    def _as_part(self, value: Any, parameter: Tensor) -> Any:
        if not isinstance(value, Tensor):
            return value
        if parameter in self._sharded and value.shape == parameter.shape:
            return as_sharded(value, self._sharded[parameter].shape, self.mesh)
        return value.cpu()

    def _local_part(self, value: Any, parameter: Tensor | None) -> Any:
        is_whole = parameter in self._sharded and getattr(value, "shape", None) == self._sharded[parameter].shape
        return value[local_rows(len(value), self.mesh)].clone() if is_whole else value

    def _local_parts(self, entries: Mapping[Any, Any], parameter_of: Callable[[Any], Tensor | None]) -> dict[Any, Any]:
        """Every worker has what is sharded already. Rank zero sends the rest, one tensor at a time."""
        workers = self._workers
        return {
            key: entries[key].to_local()
            if is_sharded
            else self._local_part(workers.broadcast(entries.get(key)), parameter_of(key))
            for key, is_sharded in workers.broadcast({k: isinstance(v, DTensor) for k, v in entries.items()}).items()
        }


class _Branching:
    """Checks that a model whose batches may leave parameters out still runs the same layers on every worker.

    Layers of one shape would otherwise be put together from each other's shards, without an error.
    """

    def __init__(self, units: Mapping[nn.Module, Mapping[Tensor, tuple[nn.Module, str]]], workers: Workers) -> None:
        """The last of the `units` is the model."""
        self.use = ParameterUse((parameter for places in units.values() for parameter in places), workers)
        self._workers = workers
        #: What FSDP gathers each trainable parameter into
        self._whole: dict[Tensor, Tensor] = {}
        #: For each call of a unit in this pass, the autograd nodes of its outputs
        self.calls: list[list[Any]] = []
        for number, (unit, places) in enumerate(units.items()):
            unit.register_forward_pre_hook(functools.partial(self._check_in_step, number), prepend=True)
            unit.register_forward_pre_hook(functools.partial(self._note_whole, places))
            unit.register_forward_hook(self._note_call)
        unit.register_forward_hook(functools.partial(self._check_in_step, -1))
        cast(FSDPModule, unit).set_reduce_scatter_unused_params(True)

    def backward(self, loss: Tensor) -> None:
        """FSDP gathers a layer again only where the loss depends on its output."""
        graph = torch_compat.nodes_behind([loss])
        self._check_same([not graph.isdisjoint(nodes) for nodes in self.calls])
        self.use.backward(loss, self._whole)
        self.calls.clear()

    def _check_same(self, numbers: Sequence[int]) -> None:
        table = self._workers.gather_numbers(numbers)
        if (table != table[0]).any():
            raise UserError(
                "--parallel fsdp needs every batch to run the same layers, in one order, and its loss to use the "
                "same ones. Use ddp."
            )

    def _check_in_step(self, number: int, *_: Any) -> None:
        self._check_same([number])

    def _note_whole(self, places: Mapping[Tensor, tuple[nn.Module, str]], *_: Any) -> None:
        self._whole |= {
            parameter: whole for parameter, place in places.items() if (whole := getattr(*place)).requires_grad
        }

    def _note_call(self, _: nn.Module, __: Any, outputs: Any) -> None:
        self.calls.append([output.grad_fn for output in torch_compat.tensors_in(outputs)])


@torch.compiler.disable  # type: ignore[untyped-decorator, unused-ignore]
def _with_widened_weights(norm: nn.Module, forward: Forward, /, *arguments: Any, **named: Any) -> Any:
    """FSDP halves all weights of a unit, but batch norm's kernel needs them in the type of its statistics."""
    like = getattr(norm, "running_mean", None)
    widened = {} if like is None else {name: weight.to(like) for name, weight in norm.named_parameters(recurse=False)}
    vars(norm).update(widened)
    try:
        return forward(*arguments, **named)
    finally:
        for name in widened:
            del vars(norm)[name]


def _without_views(_: nn.Module, __: Any, outputs: Any) -> Any:
    """Changing a view in place, as a ReLU may, drops the hook by which FSDP gathers for the backward pass."""
    if not any(output.requires_grad and torch_compat.is_view(output) for output in torch_compat.tensors_in(outputs)):
        return None
    return torch_compat.map_leaves(lambda output: output.clone() if isinstance(output, Tensor) else output, outputs)


def _mesh(workers: Workers, within_machines: bool) -> DeviceMesh:
    hosts = workers.gather(_machine())
    size = hosts.count(hosts[0]) if within_machines else workers.count
    if size == workers.count:
        return DeviceMesh.from_group(cast(dist.ProcessGroup, dist.group.WORLD), workers.device.type)
    if hosts != [host for host in dict.fromkeys(hosts) for _ in range(size)]:
        raise UserError("--hybrid-shard needs the same number of workers on each machine, with ranks in a row.")
    mesh = init_device_mesh(workers.device.type, (workers.count // size, size), mesh_dim_names=("machines", "shards"))
    for group in mesh.get_all_groups():
        group.set_timeout(COLLECTIVE_TIMEOUT)
        workers.lockstep_groups.append(group)
    return mesh


def _machine() -> str:
    return socket.gethostname()


def _check(job: Job, is_rank_zero: bool) -> None:
    for name, parameter in job.task.model.named_parameters():
        if parameter.is_meta and (is_rank_zero or job.custom_optimizer):
            raise UserError(f"{name} is on the meta device. Only a secondary worker without an optimizer may do that.")
        if not parameter.ndim:
            raise UserError(f"--parallel fsdp cannot shard {name}, which has no axis. Give it the shape (1,).")
    kind = type(job.custom_optimizer.optimizer) if job.custom_optimizer else torch.optim.SGD
    if kind not in [getattr(torch.optim, name) for name in _ELEMENTWISE]:
        raise UserError(f"--parallel fsdp cannot use {kind.__name__}. It takes torch's {', '.join(_ELEMENTWISE)}.")
    if job.may_skip_parameters and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        raise UserError(f"--parallel fsdp needs a newer torch than {torch.__version__} for this model, such as 2.13.")


def _gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """A worker may have no rows of a small parameter."""
    return [parameter.grad for parameter in parameters if parameter.grad is not None and parameter.grad.numel()]
