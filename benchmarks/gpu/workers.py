"""DDP and FSDP with a worker on each GPU, against one process on the CPU. The workers run this module too."""

import os
import re
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

from benchmarks.gpu.bench import Bench, require_at_most, without_plots
from benchmarks.gpu.gradients import LIMITS, relative_error
from benchmarks.gpu.resuming import require_same_weights, weights_of
from benchmarks.gpu.tasks import PRECISIONS, Settings, Task, tasks_of
from sockeye_like.device import cuda

_SGD = {"max_updates": 1, "optimizer": "sgd", "initial_learning_rate": 1.0}
_PASSES = 2
_KINDS = ("ddp", "fsdp")


def check(bench: Bench) -> None:
    count = 2 if bench.is_rehearsal else len(cuda.gpus())
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc_per_node",
        count,
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        port,
    ]
    words = [*launcher, "-m", "benchmarks.gpu.workers", bench.folder, bench.is_rehearsal]
    with subprocess.Popen([sys.executable, *map(str, words)]) as torchrun:
        exact = bench.new_folder()
        tasks_of("text", bench)[0].train(output=exact, use_cpu=True, update_interval=_PASSES * count, **_SGD)
        for name, (precision, _) in _cases(bench).items():
            with bench.case(name) as figures:
                figures |= {"workers": count, "execution": _outcome(bench.folder / name, torchrun)}
                ours, expected = (
                    [last - first for last, first in zip(weights_of(one), weights_of(one, 0), strict=True)]
                    for one in (bench.folder / name, exact)
                )
                require_at_most(figures, "gradient_error", relative_error(ours, expected), LIMITS[precision][1])
        for kind in _KINDS:
            with bench.case(f"{kind}, resumed") as figures:
                folders = [bench.folder / f"{kind}, {name}" for name in ("resumed", "unbroken")]
                figures["execution"] = [_outcome(folder, torchrun) for folder in folders][0]
                require_same_weights(figures, *folders)
    with bench.case("the workers exit") as figures:
        require_at_most(figures, "exit_status", abs(torchrun.returncode), 0)


def _cases(bench: Bench) -> dict[str, tuple[str, Settings]]:
    """The number type that bounds the error, and the settings."""
    # With a single update, float16's first loss scale could overflow.
    half = ["bfloat16 O1", "bfloat16 O2"] if bench.runs_bfloat16 else []
    names = ["float32", *half[bench.is_rehearsal :]]
    cases = {
        f"{kind}, {name}": (name.split()[0], PRECISIONS[name] | {"parallel": kind}) for kind in _KINDS for name in names
    }
    return cases | {
        "ddp, gradients sent in float16": ("float16", PRECISIONS["float32"] | {"gradient_compression": "fp16"})
    }


def _outcome(folder: Path, torchrun: subprocess.Popen[bytes]) -> str:
    """Waits for the workers to finish this run. Returns how it was executed, by its log."""
    done = folder.with_name(f"{folder.name}.done")
    while not done.exists():
        if torchrun.poll() is not None and not done.exists():
            raise RuntimeError(f"torchrun has ended with status {torchrun.returncode}.")
        time.sleep(0.1)
    if error := done.read_text():
        raise RuntimeError(error)
    (line, *_) = re.findall(r"Execution: (.*(?:DDP|FSDP) over .*)", (folder / "log").read_text())
    return str(line)


def _in_worker(folder: Path, is_rehearsal: bool) -> None:
    rank = int(os.environ["RANK"])
    (own := folder / f"worker-{rank}").mkdir()
    bench = Bench(own, is_rehearsal)
    without_plots()

    def train(task: Task, name: str, *launches: Settings) -> None:
        error = ""
        try:
            for settings in launches:
                task.train(output=folder / name, use_cpu=is_rehearsal, worker_timeout=40, **settings)
        except Exception:
            error = traceback.format_exc()
        if not rank:
            (own / "done").write_text(error)
            (own / "done").replace(folder / f"{name}.done")

    task = tasks_of("text", bench)[0]
    for name, (_, settings) in _cases(bench).items():
        train(task, name, settings | _SGD | {"update_interval": _PASSES})
    task = tasks_of("text", bench, has_dropout=True)[0]
    for kind in _KINDS:
        settings = {"parallel": kind, "deterministic": True, "checkpoint_interval": 2}
        train(task, f"{kind}, unbroken", settings | {"max_updates": 4})
        train(task, f"{kind}, resumed", settings | {"max_updates": 2}, settings | {"max_updates": 4})


if __name__ == "__main__":
    _in_worker(Path(sys.argv[1]), sys.argv[2] == "True")
