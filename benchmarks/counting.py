"""What a GPU would be given, counted on the meta device: kernels, bytes, shapes, padding and compilations."""

import argparse
import collections
import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.gpu.corpus import Corpus
from benchmarks.harness import corpus_file, print_table
from sockeye_like.core.protocols import Job
from sockeye_like.device.torch_compat import map_leaves, tensors_in
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.tasks.table import TASKS
from sockeye_like.training.distributed.ddp import DataParallel
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.optim.optimizers import build_optimizer
from sockeye_like.training.precision.modes import HalfWeights, Precision
from sockeye_like.training.tracing.compiled import Compiled, Mode

_META, _CPU, _HALF = torch.device("meta"), torch.device("cpu"), torch.bfloat16
_ACCUMULATED = ["--amp-level", "O1", "--batch-order", "shuffled", "--batch-size", 4096, "--update-interval", 8]
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_dot_product")
_LAUNCH_NOTHING = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "_record_function", "sym_")
#: They write their first argument without reading it, or read only the shape of it.
_IGNORE_THE_FIRST = ("copy_", "_foreach_copy_", "fill_", "zero_", "new_", "zeros_like", "ones_like")
#: They touch as much of their first argument as their indices pick.
_INDEXING = ("embedding", "index_select", "gather", "index_copy_")
#: CUDA's multi-tensor kernels take about so many tensors at a time.
_TENSORS_A_KERNEL = 36


class _AsOnCuda(TorchFunctionMode):
    """CUDA's fused dropout and attention, and its autocast for the operations of a Transformer."""

    def __init__(self, autocasts: bool) -> None:
        super().__init__()
        self._autocasts = autocasts

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        if self._autocasts and function in (functional.linear, functional.scaled_dot_product_attention):
            arguments = map_leaves(lambda leaf: leaf.to(_HALF) if isinstance(leaf, Tensor) else leaf, arguments)
        if function is functional.dropout:
            return torch.native_dropout(arguments[0], named["p"], True)[0]
        if function is functional.scaled_dot_product_attention:
            queries, keys, values, bias, rate, causal = arguments
            bias = None if bias is None else bias.expand(*queries.shape[:3], keys.size(2))
            attention = torch.ops.aten._scaled_dot_product_efficient_attention
            return attention(queries, keys, values, bias, True, rate, causal)[0]
        return function(*arguments, **named or {})


class _Counter(TorchDispatchMode):
    """An operator is a kernel, which reads its arguments and writes its results once."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels, self.moved = 0, collections.Counter[str]()

    def __torch_dispatch__(self, operator: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
        result, name = operator(*arguments, **named or {}), operator.__name__.partition(".")[0]
        read, written = tensors_in((arguments, named)), tensors_in(result)
        if operator.is_view or name.startswith(_LAUNCH_NOTHING) or not any(one.is_meta for one in read + written):
            return result
        is_many = name.startswith(("_foreach", "_fused"))
        self.kernels += -(-len(arguments[0]) // _TENSORS_A_KERNEL) + (name == "_foreach_norm") if is_many else 1
        if is_many and result is None:
            # Adam writes the weights and both moments.
            written = [*arguments[0]] * (3 if name.startswith("_fused") else 1)
        if name.startswith(_IGNORE_THE_FIRST):
            read = tensors_in(arguments[1:])
        elif name in _INDEXING:
            read, written = (read[1:], read[-1:]) if name.endswith("_") else (read[1:] + written, written)
        if not name.startswith(_PRODUCTS):
            self.moved[name] += sum(map(_bytes, read + written))
        return result


def _bytes(tensor: Tensor) -> int:
    """An axis that is broadcast counts once."""
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(sizes).numel() * tensor.element_size()


@contextlib.contextmanager
def _on_meta(flags: Sequence[object]) -> Iterator[tuple[Job, Compiled, Callable[[], None]]]:
    """The job of `translation/base`, the module that a pass calls, and a function that makes the next update."""
    with tempfile.TemporaryDirectory() as folder:
        words = ["--config", "translation/base", "-o", folder, "--decode-and-evaluate", 0, "--quiet", *flags]
        settings, scratch = read_train_settings(list(map(str, words))), Path(folder, "data")
        data, autocasts = TASKS[settings.task].data_module(settings), settings.precision.amp_level == "O1"
        data.prepare(scratch)
        with (
            data.open(scratch) as job,
            mock.patch("sockeye_like.losses.cross_entropy.product_type", lambda _: _HALF),
            mock.patch("torch.optim.adam._device_dtype_check_for_fused"),
            mock.patch("torch.nn.utils.clip_grad._has_foreach_support", return_value=True),
            mock.patch("torch.autocast", lambda *_, **__: contextlib.nullcontext()),
        ):
            model, precision = job.task.model, Precision() if autocasts else HalfWeights(_CPU, _HALF)
            for tensor in (*model.parameters(), *model.buffers()):
                torch.utils.swap_tensors(tensor, type(tensor)(torch.empty_like(tensor, device=_META)))
            precision.attach(model.train(), build_optimizer(model, settings.optimization, []))
            module, parallelism = Compiled(job, precision, settings.execution, _META), DataParallel(Workers(_META), "")
            pads = settings.execution.execution == "compile"

            def update() -> None:
                for planned in job.batch_loader.take(settings.batches_in_update(1)):
                    batch = (module.shaped(planned.load()) if pads else planned.load()).to(_META)
                    with _AsOnCuda(autocasts) if module.mode is Mode.EAGER else contextlib.nullcontext():
                        loss = module(batch)
                    with precision.scaling(loss.total / planned.count, True) as scaled:
                        scaled.backward()
                precision.step(parallelism.clip_gradients(precision.masters, settings.optimization).isfinite())

            yield job, module, update


def count_work(flags: Sequence[object], by_operator: bool, updates: int = 4) -> tuple[float, float]:
    """The kernels and the bytes outside products, for each update of 32,768 target tokens."""
    with _on_meta(flags) as (job, _, update):
        update()
        tokens = sum(batch.count for batch in job.batch_loader.peek(updates * 32768 // (job.batch_size or 1)))
        with _Counter() as counter:
            for _ in range(updates):
                update()
    if by_operator:
        print(", ".join(f"{name} {size / tokens * 32768e-9:.1f}" for name, size in counter.moved.most_common(16)))
    return counter.kernels / updates, counter.moved.total() / tokens * 32768


def count_shapes(flags: Sequence[object]) -> list[str]:
    """Over an epoch. Graphs are captured by torch.compile and differentiated, but no code is generated for them."""
    shapes, real, padded, graphs, counts = set[Any](), 0, 0, list[Any](), list[int]()

    def noting(graph: Any, inputs: Any) -> Any:
        # This may raise, to have the graph captured again with its floats as constants.
        graphs.append(torch._dynamo.lookup_backend("aot_eager")(graph, inputs))
        return graphs[-1]

    torch.compiler.reset()
    with _on_meta([*flags, "--execution", "compile"]) as (job, module, update):
        assert job.fixed_shapes
        module.mode, batches = Mode.COMPILED, job.batch_loader.batches_in_epoch
        for planned in job.batch_loader.peek(batches):
            batch = planned.load()
            masked, count = job.fixed_shapes.masked(job.fixed_shapes.padded(batch))
            shapes.add(tuple(tensor.shape for tensor in vars(masked).values()))
            real += count + int((batch.source != 0).sum())
            padded += masked.source.numel() + masked.target.numel()
        with torch.compiler.set_stance(force_backend=noting):
            for _ in range(batches):
                update()
                counts.append(len(graphs))
    return [str(batches), str(len(shapes)), f"{1 - real / padded:.1%}", str(counts[0]), str(counts[-1] - counts[0])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--raw", type=Path, help="a folder with raw train and val in .en and .de")
    parser.add_argument("--corpus", nargs=3, metavar=("TABLE", "SOURCE", "TARGET"), help="a table and two columns")
    parser.add_argument("--by-operator", action="store_true", help="also print the gigabytes of each operator")
    arguments, corpora = parser.parse_args(), dict[str, list[object]]()
    with tempfile.TemporaryDirectory() as folder:
        text = Corpus.write(Path(folder, "text"), 12_000).folder
        files = ["-s", text / "train.src", "-t", text / "train.trg", "--validation-size", 32]
        rows = {
            "O1, and eight sorted batches": _ACCUMULATED,
            "the preset": [],
            "in fixed shapes": ["--execution", "compile"],
        }
        counts = {name: count_work([*files, *flags], arguments.by_operator) for name, flags in rows.items()}
    first = next(iter(counts.values()))[1]
    print_table(
        ["one update, before compiling", "kernels", "GB moved outside products", "share"],
        [[name, f"{count:,.0f}", f"{size / 1e9:.1f}", f"{size / first:.0%}"] for name, (count, size) in counts.items()],
    )
    if raw := arguments.raw:
        corpora[raw.name] = ["-s", corpus_file(raw, "train.en"), "-t", corpus_file(raw, "train.de")]
    if table := arguments.corpus:
        corpora[table[0]] = ["--corpus", table[0], "--columns", *table[1:]]
    if corpora:
        print_table(
            ["one epoch", "updates", "shapes", "padding", "compilations in the first update", "later"],
            [[name, *count_shapes([*flags, "--validation-size", 32])] for name, flags in corpora.items()],
        )


if __name__ == "__main__":
    main()
