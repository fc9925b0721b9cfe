"""Faults at random moments on 1, 2 and 4 workers. No job may hang, and each run must end as an unbroken one does.

Workers and torchrun's agents are forked from a process that has already imported torch, so that the faults land in the
work (preparing, resuming, updates, decoding and saves) and not in Python's start-up. The runs are on a small disk in a
mount namespace of their own, which needs Linux and ``unshare``.
"""

import argparse
import collections
import contextlib
import itertools
import math
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from tqdm import tqdm

from benchmarks.harness import machine, print_table
from sockeye_like import train
from sockeye_like.demos.translation import distinct_numbers, english, german
from sockeye_like.tasks.text.task import TranslationTask
from sockeye_like.training.checkpoint import background
from sockeye_like.training.checkpoint.history import read_metrics
from sockeye_like.training.run_state import RunState

WORKER_TIMEOUT, CHECKPOINT_INTERVAL = 5, 3
#: A job that has not reacted to a fault by then counts as hung.
PATIENCE = 60
# Frequent checkpoints, dropout, pruning, and plateaus that roll back.
FLAGS = (
    "--num-layers 1 --transformer-model-size 32 --transformer-attention-heads 2 --threads 1 "
    "--transformer-feed-forward-num-hidden 32 --initial-learning-rate 0.01 --use-cpu --decode-and-evaluate 3 "
    "--optimized-metric chrf --learning-rate-reduce-num-not-improved 3 --keep-last-params 2 -q "
    f"--checkpoint-interval {CHECKPOINT_INTERVAL} --worker-timeout {WORKER_TIMEOUT}"
)
TIMINGS = ("time-elapsed", "decode-walltime-val", "avg-sec-per-sent-val")
SIGNALS = ("SIGKILL", "SIGTERM", "SIGHUP", "SIGSTOP")
FULL_DISK, SUSPENSION, JOINING, LEAVING = "a full disk", "SIGSTOP to all, then SIGCONT", "a node joins", "a node leaves"
#: For each shortage of a run: the share of the run at which it comes, and whether it is in the backward pass
SHORTAGES = {0.15: True, 0.4: False, 0.7: True}
#: After these, no update may have to be done again.
SAVING = ("SIGTERM", "SIGHUP", SUSPENSION, JOINING)

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.utils.tensorboard",
        "matplotlib.figure",
        "torch.distributed.launcher.api",
        "sockeye_like.training.run",
        "sockeye_like.training.distributed.fsdp",
        "sockeye_like.tasks.text.data",
        "sockeye_like.families.transformer.family",
    ]
)


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str
    updates: int
    parallel: str
    in_background: bool

    @property
    def model(self) -> Path:
        return self.folder / "disk" / self.name

    @property
    def words(self) -> list[str]:
        data = f"-s {self.folder}/train.en -t {self.folder}/train.de -vs {self.folder}/val.en -vt {self.folder}/val.de"
        return f"{data} {FLAGS} --parallel {self.parallel} --max-updates {self.updates} -o {self.model}".split()

    def note(self, event: str, kind: str = "events") -> None:
        """Each update and each fault. A run that was wiped would end with the right weights too, but not these."""
        with open(self.folder / f"{self.name}.{kind}", "a") as file:
            file.write(f"{event}\n")

    def take_console(self) -> None:
        os.dup2(os.open(self.folder / f"{self.name}.console", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)

    def events(self) -> list[str]:
        path = self.folder / f"{self.name}.events"
        return path.read_text().splitlines() if path.exists() else []

    def equals(self, other: "Run") -> bool:
        (rows, weights), (other_rows, other_weights) = self._result(), other._result()
        # The validation loss is summed in another order on another number of workers.
        return (weights, rows.keys()) == (other_weights, other_rows.keys()) and all(
            math.isclose(value, other_rows[key], rel_tol=1e-9) for key, value in rows.items()
        )

    def _result(self) -> tuple[dict[object, float], object]:
        rows = enumerate(read_metrics(self.model))
        files = {path.name: torch.load(path, weights_only=True) for path in self.model.glob("params.*")}
        return (
            {(number, key): row[key] for number, row in rows for key in row if key not in TIMINGS},
            {(file, name): tensor.tolist() for file, weights in files.items() for name, tensor in weights.items()},
        )


def running_short(run: Run, state: RunState, workers: int) -> contextlib.AbstractContextManager[object]:
    """One worker fails once, at the same updates in every run. A resume past them must remember the smaller passes."""
    update, cut, loss = state.progress.updates + 1, state.step.sizer.cut, TranslationTask.loss
    in_backward = {round(share * run.updates): place for share, place in SHORTAGES.items()}.get(update)

    def starve(*_: object) -> None:
        torch.empty(2**60, dtype=torch.uint8)

    def starving(task: TranslationTask, outputs: tuple[torch.Tensor, ...], batch: Any) -> object:
        if state.step.sizer.cut == cut and len(batch.target) > 1:
            outputs[0].register_hook(starve) if in_backward else starve()
        return loss(task, outputs, batch)

    if in_backward is None or int(os.environ.get("RANK", 0)) != update % workers:
        return contextlib.nullcontext()
    return mock.patch.object(TranslationTask, "loss", starving)


def work(run: Run, variables: dict[str, object], elastic: bool = False) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    workers, advance = int(os.environ.get("WORLD_SIZE", 1)), RunState.advance

    def noted(state: RunState) -> object:
        # Other workers cut anew, and so draw other dropout masks.
        with contextlib.nullcontext() if elastic else running_short(run, state, workers):
            result = advance(state)
        if result.was_cut and os.environ.get("RANK", "0") == "0":
            run.note(str(state.progress.updates), "shortages")
        if os.environ.get("RANK", "0") == "0":
            run.note(f"{state.progress.updates} on {workers}")
        return result

    # Under nohup it would be ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    # tqdm's usual lock is a named semaphore here, which a killed process would leave behind.
    tqdm.set_lock(threading.RLock())
    run.take_console()
    if run.in_background:
        background.LARGE_BYTES = 0
    # A sum of two gradients is the same on one worker as on two, so the weights can be compared exactly.
    flags = "--overwrite-output --batch-size 100 --batches-per-update 2" if elastic else "--global-batch-size 400"
    # Adam's kernel rounds the rest of a shard that fills no vector register otherwise.
    flags += " --pad-vocab-to-multiple-of 64" * (elastic and run.parallel == "fsdp")
    with mock.patch.object(RunState, "advance", noted):
        try:
            train.main([*run.words, *flags.split()])
        except SystemExit as ending:
            # torchrun takes a function that exits for one that has failed.
            if ending.code:
                raise


def agent(run: Run, port: int, is_host: bool) -> None:
    """What ``torchrun --nnodes 1:2`` runs, but with short waits and forked workers."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    run.take_console()
    tempfile.tempdir = str(run.folder)
    waits = {"last_call_timeout": 1, "keep_alive_interval": 1, "keep_alive_max_attempt": 3}
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=2,
        nproc_per_node=1,
        run_id=run.name,
        rdzv_backend="c10d",
        rdzv_endpoint=f"127.0.0.1:{port}",
        rdzv_configs={"is_host": is_host, **waits},
        local_addr="127.0.0.1",
        max_restarts=1000,
        start_method="fork",
    )
    elastic_launch(config, work)(run, {}, True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(target: Callable[..., None], *arguments: object) -> BaseProcess:
    process = context.Process(target=target, args=arguments)
    process.start()
    return process


def launch(run: Run, workers: int, elastic: bool = False) -> list[BaseProcess]:
    shared = {"WORLD_SIZE": workers, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, **shared} for rank in range(workers)] if workers > 1 else [{}]
    return [start(work, run, variables, elastic) for variables in ranks]


def wait_until(condition: Callable[[], object], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(is_met)


def have_ended(processes: Sequence[BaseProcess]) -> bool:
    return not any(process.is_alive() for process in processes)


def send(processes: Sequence[BaseProcess], name: str, kill: Callable[[int, int], None] = os.kill) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            if process.pid and process.is_alive():
                kill(process.pid, getattr(signal, name))


@dataclass
class Outcome:
    faults: int = 0
    hangs: int = 0
    #: Until the job had ended or, where it goes on, was training again
    longest_seconds: float = 0.0
    most_repeated: int = 0


class Soak:
    def __init__(self, unnamed: Run) -> None:
        self._unnamed, self._folder, self._random = unnamed, unnamed.folder, random.Random(0)
        self.outcomes: dict[str, Outcome] = collections.defaultdict(Outcome)
        self.runs = self.spoiled = 0

    def use_up(self, faults: list[str], workers: int, elastic: bool = False) -> None:
        """Starts new runs for as long as there are faults left."""
        unbroken = replace(self._unnamed, name=f"unbroken.{workers}.{elastic}")
        began, processes = time.monotonic(), launch(unbroken, workers, elastic)
        self._finish(unbroken, processes)
        self._longest_wait = (time.monotonic() - began) / 4
        while faults:
            self.runs += 1
            run = replace(self._unnamed, name=str(self.runs))
            self._change_members(run, faults) if elastic else self._relaunch(run, workers, faults)
            self.spoiled += self._has_lost_work(run) or not run.equals(unbroken)
            print(f"{len(faults)} faults left on {workers}; {self.spoiled} of {self.runs} runs spoiled", flush=True)

    def _relaunch(self, run: Run, workers: int, faults: list[str]) -> None:
        seen, processes = 0, launch(run, workers)
        while faults:
            # Start-up takes longer than these few updates, and would otherwise get most of the faults.
            if faults[-1] == SUSPENSION or self._random.random() < 0.75:
                wait_until(lambda seen=seen, job=processes: len(run.events()) > seen or have_ended(job), PATIENCE)
            if self._ends_soon(processes[:1]):
                break
            fault = faults.pop()
            victims = self._random.sample(processes, 1 if fault == "SIGSTOP" else self._random.choice([1, workers]))
            if fault == SUSPENSION:
                run.note(fault)
                send(processes, "SIGSTOP")
                time.sleep(WORKER_TIMEOUT + 1)
                send(processes, "SIGCONT")
                self._await_training(run, fault, workers, processes)
                continue
            if fault == FULL_DISK:
                with contextlib.suppress(OSError), open(self._folder / "disk" / "ballast", "wb", buffering=0) as file:
                    while True:
                        file.write(bytes(2**20))
            else:
                send(victims, fault)
            # Once the others have ended, a launcher would kill the frozen worker.
            awaited = [process for process in processes if fault != "SIGSTOP" or process not in victims]
            self._await(fault, lambda awaited=awaited: have_ended(awaited))
            self._retry_if_too_late(fault, faults, awaited)
            send(processes, "SIGKILL")
            wait_until(lambda processes=processes: have_ended(processes), PATIENCE)
            # Only now, since a run goes on for a few updates on a full disk.
            run.note(fault)
            (self._folder / "disk" / "ballast").unlink(missing_ok=True)
            if (best := run.model / "params.best").is_symlink():
                torch.load(best, weights_only=True)
            seen, processes = len(run.events()), launch(run, workers)
        self._finish(run, processes)

    def _change_members(self, run: Run, faults: list[str]) -> None:
        """The first node hosts the rendezvous, so it stays. The second leaves on notice or is killed."""
        port = free_port()
        nodes = [start(agent, run, port, True)]
        wait_until(run.events, PATIENCE)
        while faults and not self._ends_soon(nodes[:1]) and not self._is_nearly_done(run):
            faults.pop()
            run.note(fault := JOINING if len(nodes) == 1 else LEAVING)
            if fault == JOINING:
                nodes.append(start(agent, run, port, False))
            else:
                send([nodes.pop()], self._random.choice(["SIGTERM", "SIGKILL"]), kill_node)
            self._await_training(run, fault, len(nodes), nodes[:1])
            self._retry_if_too_late(fault, faults, nodes[:1])
        self._finish(run, nodes[:1])
        send(nodes, "SIGKILL", kill_node)

    def _retry_if_too_late(self, fault: str, faults: list[str], processes: Sequence[BaseProcess]) -> None:
        """A fault does not count if the run has come to its proper end in spite of it."""
        if all(process.exitcode == 0 for process in processes):
            self.outcomes[fault].faults -= 1
            faults.append(fault)

    def _is_nearly_done(self, run: Run) -> bool:
        """A node that joins then would find the job over, which is no fault."""
        return int(next(event for event in reversed(run.events()) if event[0].isdigit()).split()[0]) > run.updates - 10

    def _ends_soon(self, processes: Sequence[BaseProcess]) -> bool:
        return wait_until(lambda: have_ended(processes), self._random.uniform(0, self._longest_wait))

    def _await_training(self, run: Run, fault: str, workers: int, processes: Sequence[BaseProcess]) -> None:
        seen = len(run.events())
        self._await(fault, lambda: have_ended(processes) or f" on {workers}" in "".join(run.events()[seen:]))

    def _await(self, fault: str, reaction: Callable[[], bool]) -> None:
        outcome, began = self.outcomes[fault], time.monotonic()
        outcome.faults += 1
        outcome.hangs += not wait_until(reaction, PATIENCE)
        outcome.longest_seconds = max(outcome.longest_seconds, time.monotonic() - began)

    def _finish(self, run: Run, processes: Sequence[BaseProcess]) -> None:
        if not wait_until(lambda: have_ended(processes), 10 * PATIENCE) or any(
            process.exitcode for process in processes
        ):
            send(processes, "SIGKILL")
            sys.exit(f"A launch failed:\n{(run.folder / f'{run.name}.console').read_text()[-3000:]}")

    def _has_lost_work(self, run: Run) -> bool:
        """Updates that are done again are put down to the first fault since the last update."""
        last, fault, has_lost = 0, "", False
        for is_update, events in itertools.groupby(run.events(), lambda event: event[0].isdigit()):
            if not is_update:
                fault = next(events)
                continue
            for update in (int(event.split()[0]) for event in events):
                if (repeated := last - update + 1) > 0:
                    self.outcomes[fault].most_repeated = max(self.outcomes[fault].most_repeated, repeated)
                    has_lost |= repeated > (0 if fault in SAVING else CHECKPOINT_INTERVAL * (1 + run.in_background))
                last = update
        return has_lost


def kill_node(process: int, number: int) -> None:
    """On SIGKILL the worker goes too, as when a machine fails."""
    children = Path(f"/proc/{process}/task/{process}/children").read_text().split() if number == signal.SIGKILL else []
    for member in (process, *map(int, children)):
        os.kill(member, number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="a fifth of them are changes of members")
    parser.add_argument("--updates", type=int, default=90, help="of each run")
    parser.add_argument("--parallel", choices=("ddp", "fsdp"), default="ddp")
    parser.add_argument("--background", action="store_true", help="write checkpoints as those of a large model")
    parser.add_argument("--folder", type=Path, help="an empty folder, in which the runs' consoles are kept")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.inside:
        with tempfile.TemporaryDirectory() as temporary:
            command = [sys.executable, "-m", "benchmarks.soak", "--inside", "--folder", temporary, *sys.argv[1:]]
            sys.exit(subprocess.run(["unshare", "--map-root-user", "--mount", *command]).returncode)
    folder, numbers = arguments.folder.resolve(), distinct_numbers(1000)
    (folder / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "soak", folder / "disk"], check=True)
    for name, chosen in (("val", numbers[:30]), ("train", numbers[30:])):
        for suffix, spell in (("en", english), ("de", german)):
            (folder / f"{name}.{suffix}").write_text("".join(f"{spell(number)}\n" for number in chosen))
    start(int).join()
    soak = Soak(Run(folder, "", arguments.updates, arguments.parallel, arguments.background))
    changes = arguments.faults // 5
    soak.use_up([JOINING] * changes, 1, elastic=True)
    counts = (2, 4) if arguments.parallel == "fsdp" else (1, 2, 4)
    for index, workers in enumerate(counts):
        # Nothing is left to notice that a single process is frozen.
        kinds = [kind for kind in (*SIGNALS, FULL_DISK, SUSPENSION) if workers > 1 or kind != "SIGSTOP"]
        count = len(range(index, arguments.faults - changes, len(counts)))
        soak.use_up(list(itertools.islice(itertools.cycle(kinds), count)), workers)
    print(f"\n{machine()}")
    print_table(
        ["fault", "times", "hangs", "longest reaction, seconds", "most updates done again"],
        [
            [
                fault,
                str(outcome.faults),
                str(outcome.hangs),
                f"{outcome.longest_seconds:.1f}",
                str(outcome.most_repeated),
            ]
            for fault, outcome in sorted(soak.outcomes.items())
        ],
    )
    shortages = sum(len(path.read_text().splitlines()) for path in folder.glob("[0-9]*.shortages"))
    print(f"\nBeside these, a worker ran out of memory {shortages} times.")
    print(f"{soak.spoiled} of {soak.runs} runs lost work or differ from the unbroken one.")
    sys.exit(soak.spoiled > 0 or any(outcome.hangs for outcome in soak.outcomes.values()))


if __name__ == "__main__":
    main()
