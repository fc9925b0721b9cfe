"""A worker's signs of life: whether it computes, waits for a live disk or moves data.

A thread of the worker looks for them. When none of its threads can run, a small process beside it does: the sentinel.
That runs this file as a script, so the file must import nothing of this package.
"""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import psutil

#: The sentinel's heartbeat. It may land anywhere in the worker's messages, none of which contains it.
BUSY = b"\0"

#: Shares of a core. A loop that sleeps and polls stays under the first, and a library's idle threads under the second.
_TRAINER_SHARE, _OTHERS_SHARE = 0.02, 0.2
#: A download in another thread is faster than this, and a background logger is slower.
_OTHERS_BYTES_A_SECOND = 20_000
_FRAMES_SHOWN = 25
#: The files in which a worker waits for the others
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/autograd/graph.py", "torch/nn/parallel/distributed.py")


@dataclass(frozen=True)
class _Sample:
    """What the training thread, and the other threads of this process, have used so far."""

    clock: float
    trainer_cpu: float
    others_cpu: float
    trainer_bytes: int
    others_bytes: int
    #: Whether the training thread is waiting for a disk, and how often it has been woken so far
    disk_wait: tuple[bool, int]
    places: frozenset[tuple[int, int, int]]


class Activity:
    """Make it in the thread that trains, and ask it from another. Outside Linux, it sees only CPU time."""

    def __init__(self) -> None:
        self._thread, self._native_id = threading.get_ident(), threading.get_native_id()
        self._clock = time.pthread_getcpuclockid(self._thread) if sys.platform == "linux" else None
        self._last = self._sample()
        self._children_cpu: float | None = None

    def has_worked(self, may_spin: bool) -> bool:
        """Whether it has worked since the last call. With `may_spin`, CPU time counts only if the code has moved."""
        before, now = self._last, self._sample()
        self._last, seconds = now, now.clock - before.clock
        others_cpu = now.others_cpu - before.others_cpu
        computes = (
            now.trainer_cpu - before.trainer_cpu > _TRAINER_SHARE * seconds or others_cpu > _OTHERS_SHARE * seconds
        )
        waits_for_a_live_disk = now.disk_wait[0] and now.disk_wait != before.disk_wait
        has_moved = not may_spin or now.places != before.places
        others_bytes = now.others_bytes - before.others_bytes
        transfers = now.trainer_bytes > before.trainer_bytes or others_bytes > _OTHERS_BYTES_A_SECOND * seconds
        if (computes and has_moved) or waits_for_a_live_disk or transfers:
            self._children_cpu = None
            return True
        # Finding the children means reading all of /proc, so it is the last resort.
        earlier, self._children_cpu = self._children_cpu, _cpu_of_descendants()
        return earlier is not None and self._children_cpu - earlier > _OTHERS_SHARE * seconds

    def stack(self) -> str:
        frames = list(_frames(sys._current_frames().get(self._thread)))[:_FRAMES_SHOWN]
        return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(frames))

    def is_in_collective(self) -> bool:
        file, _, _ = next(_frames(sys._current_frames().get(self._thread)), ("", 0, ""))
        return file.endswith(_COLLECTIVES)

    def _sample(self) -> _Sample:
        process = time.process_time() - time.thread_time()
        trainer = process if self._clock is None else time.clock_gettime(self._clock)
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        return _Sample(
            time.monotonic(),
            trainer,
            process - trainer,
            _bytes_moved(f"self/task/{self._native_id}"),
            _bytes_moved("self") - _bytes_moved("thread-self"),
            self._disk_wait(),
            frozenset((thread, id(frame.f_code), frame.f_lasti) for thread, frame in frames.items()),
        )

    def _disk_wait(self) -> tuple[bool, int]:
        # Only Linux takes a thread's id for that of a process, and a sandbox may not count its context switches.
        with contextlib.suppress(psutil.Error, NotImplementedError):
            if psutil.LINUX:
                thread = psutil.Process(self._native_id)
                return thread.status() == psutil.STATUS_DISK_SLEEP, thread.num_ctx_switches().voluntary
        return False, 0


def start_sentinel(
    connections: list[socket.socket], interval: float, timeout: float
) -> "subprocess.Popen[bytes] | None":
    """The worker must write to the sentinel's standard input at each beat."""
    if sys.platform != "linux" or not connections:
        return None
    descriptors = [connection.fileno() for connection in connections]
    arguments = map(str, (os.getpid(), interval, timeout, *descriptors))
    # In its own session, it is not stopped or ended along with the worker's process group.
    process = subprocess.Popen(
        [sys.executable, "-P", __file__, *arguments],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        pass_fds=descriptors,
        start_new_session=True,
    )
    if process.stdin:
        os.set_blocking(process.stdin.fileno(), False)
    return process


def _stand_sentinel(worker: int, interval: float, timeout: float, peers: list[socket.socket]) -> None:
    """A library may hold the GIL for an hour, so this beats in the worker's place for as long as that uses the CPU.

    It also kills a frozen worker that the others have given up on, so that its launcher notices.
    """
    hangups = select.poll()
    for peer in peers:
        hangups.register(peer, select.POLLRDHUP)
    process = psutil.Process(worker)
    used, silence = process.cpu_times()[:2], 0.0
    while os.getppid() == worker:
        has_beaten = bool(select.select([0], [], [], 2 * interval)[0])
        if has_beaten and not os.read(0, 4096):
            return
        before, used = used, process.cpu_times()[:2]
        silence = 0.0 if has_beaten else silence + 2 * interval
        if silence >= timeout and len(hangups.poll(0)) == len(peers):
            os.kill(worker, signal.SIGKILL)
            return
        if not has_beaten and used != before:
            for peer in peers:
                with contextlib.suppress(OSError):
                    peer.send(BUSY, socket.MSG_DONTWAIT)


def _frames(innermost: FrameType | None) -> Iterator[tuple[str, int, str]]:
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        yield frame.f_code.co_filename, line, frame.f_code.co_name


def _bytes_moved(folder: str) -> int:
    """Read and written by the thread or process of that folder in /proc. psutil has no such figure for a thread."""
    try:
        counts = dict(line.split(": ") for line in Path("/proc", folder, "io").read_text().splitlines())
    except OSError:
        return 0
    return int(counts.get("rchar", 0)) + int(counts.get("wchar", 0))


def _cpu_of_descendants() -> float:
    """The CPU seconds of this process's descendants, including those that have ended."""
    # `Process.children` raises where other users' processes cannot be read, as on many clusters.
    processes = [process.info for process in psutil.process_iter(["pid", "ppid", "cpu_times"])]
    ended, parents = os.times(), {os.getpid()}
    seconds = ended.children_user + ended.children_system
    while children := [process for process in processes if process["ppid"] in parents]:
        seconds += sum(sum(child["cpu_times"][:4]) for child in children if child["cpu_times"])
        parents = {child["pid"] for child in children}
    return seconds


if __name__ == "__main__":
    _stand_sentinel(
        int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), [socket.socket(fileno=int(n)) for n in sys.argv[4:]]
    )
