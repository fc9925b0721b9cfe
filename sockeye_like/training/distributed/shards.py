"""The sharded tensors of a training state, which all workers write and read through torch.distributed.checkpoint.

They lie in a folder of safetensors files, since that library's default storage pickles its index. The state's main file
has a reference in the place of each. Every tensor is sharded by rows.
"""

import contextlib
import itertools
import json
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from sockeye_like.core.extras import import_extra
from sockeye_like.storage.checksums import crc32_of_file
from sockeye_like.storage.files import check_owned, sync, write_file
from sockeye_like.storage.weights import Damaged
from sockeye_like.training.distributed.workers import Workers

_CHECKSUMS_NAME = "checksums.json"
_REFERENCE = "sharded tensor"
#: The size of one worker's file. The library holds a file's content in memory twice while it writes.
_FILE_BYTES = 2**25


def require_safetensors() -> None:
    import_extra("safetensors", "pretrained", "A sharded training state")


def local_rows(count: int, mesh: DeviceMesh) -> slice:
    """This worker's rows, as torch.chunk divides them. The last workers may get none."""
    size, number = -(-count // mesh.size(mesh.ndim - 1)), mesh.get_local_rank(mesh.ndim - 1)
    return slice(min(count, number * size), min(count, (number + 1) * size))


def as_sharded(rows: Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    return DTensor.from_local(rows, mesh, placements, shape=shape, stride=torch.empty(shape, device="meta").stride())


def save(tree: Any, folder: Path, workers: Workers) -> Any:
    """Returns `tree` with references. The `folder` must be empty."""
    keys: dict[Tensor, str] = {}

    def reference(leaf: Any) -> Any:
        if not isinstance(leaf, DTensor):
            return leaf
        key = keys.setdefault(leaf, str(len(keys)))
        return {_REFERENCE: key, "shape": list(leaf.shape), "type": str(leaf.dtype).removeprefix("torch.")}

    tree = _mapped(reference, tree)
    sizes = (tensor.numel() * tensor.element_size() // workers.count for tensor in keys)
    files = {key: 1 + end // _FILE_BYTES for key, end in zip(keys.values(), itertools.accumulate(sizes), strict=True)}
    workers.on_all_ranks(lambda: check_owned(folder))
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    # The library's own fsync would end the run on a disk that has none.
    writer.sync_files = False
    with _with_plain_errors():
        tensors = {key: tensor for tensor, key in keys.items()}
        dcp.save(tensors, storage_writer=writer, process_group=workers.control)
    local = workers.on_all_ranks(lambda: _sync_local_files(folder, workers.rank))
    checksums = {name: value for part in workers.gather(local) for name, value in part.items()}
    workers.rank_zero_only(lambda: write_file(folder / _CHECKSUMS_NAME, json.dumps(checksums).encode()))
    return tree


def check(folder: Path) -> None:
    try:
        checksums = dict(json.loads((folder / _CHECKSUMS_NAME).read_bytes()))
    except (ValueError, TypeError) as error:
        raise Damaged(f"{folder.name}/{_CHECKSUMS_NAME} is broken") from error
    for name in sorted({*checksums, *(path.name for path in folder.glob("*.safetensors"))}):
        if not (folder / name).is_file() or crc32_of_file(folder / name) != checksums.get(name):
            raise Damaged(f"{folder.name}/{name} is missing or fails its checksum")


def load(tree: Any, folder: Path, mesh: DeviceMesh | None) -> Any:
    """`tree` with tensors for its references: this worker's rows or, without a `mesh`, all. It uses no collective."""
    require_safetensors()
    tensors: dict[str, Tensor] = {}

    def tensor(leaf: Any) -> Any:
        if not (isinstance(leaf, dict) and _REFERENCE in leaf):
            return leaf
        key, shape, dtype = leaf[_REFERENCE], torch.Size(leaf["shape"]), getattr(torch, leaf["type"])
        if key not in tensors and mesh is not None:
            rows = len(range(shape[0])[local_rows(shape[0], mesh)])
            # Real rows would be moved to the mesh's GPU, and take its room while the size of a pass is found.
            outline = as_sharded(torch.empty((rows, *shape[1:]), dtype=dtype, device="meta"), shape, mesh)
            tensors[key] = torch.empty_like(outline, device="cpu")
        elif key not in tensors:
            tensors[key] = torch.empty(shape, dtype=dtype)
        return tensors[key]

    tree = _mapped(tensor, tree)
    with _with_plain_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="torch.distributed is disabled")
        reader = dcp.HuggingFaceStorageReader(str(folder))
        dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tree


def _mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Tensors lie only in dictionaries."""
    if isinstance(tree, dict) and _REFERENCE not in tree:
        return {key: _mapped(function, value) for key, value in tree.items()}
    return function(tree)


def _sync_local_files(folder: Path, rank: int) -> dict[str, int]:
    """Returns their checksums. The library names a file after the rank that wrote it, counted from 1."""
    paths = list(folder.glob(f"shard-{rank + 1:05d}-*"))
    for path in paths:
        with path.open("r+b") as file:
            sync(file)
    return {path.name: crc32_of_file(path) for path in paths}


@contextlib.contextmanager
def _with_plain_errors() -> Iterator[None]:
    """The library raises, on every worker, a bundle of what went wrong on any."""
    try:
        yield
    except dcp.CheckpointException as bundle:
        raise next(iter(bundle.failures.values()))[0] from None
