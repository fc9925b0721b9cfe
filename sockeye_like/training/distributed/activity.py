"""A worker's signs of life, which tell slow work from a deadlock.

A thread of the worker's own looks for them, and when none of its threads can run, a small process beside it does: the
sentinel. That runs this file as a script, so it imports only the standard library.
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

#: The sentinel's heartbeat. It may land anywhere in the worker's own messages, none of which contains it.
BUSY = b"\0"

#: Shares of a core. A loop that sleeps and polls stays under the first, and a library's idle threads under the second.
_OWN_SHARE, _HELPERS_SHARE = 0.02, 0.2
#: A download in another thread is faster than this, and a background logger is slower.
_HELPERS_BYTES_A_SECOND = 20_000
_FRAMES_SHOWN = 25
#: The files in which a worker waits for the others
_COLLECTIVES = ("torch/distributed/distributed_c10d.py", "torch/autograd/graph.py", "torch/nn/parallel/distributed.py")


@dataclass(frozen=True)
class _Sample:
    clock: float
    own_cpu: float
    #: Of the other threads of this process
    threads_cpu: float
    own_bytes: int
    threads_bytes: int
    #: Whether it is waiting for a disk, and how often it has been woken so far
    disk_wait: tuple[bool, int]
    places: frozenset[tuple[int, int, int]]


class Activity:
    """Made in the thread that trains, and asked from another. Without Linux's /proc, only CPU time is seen."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._proc = Path(f"/proc/self/task/{threading.get_native_id()}")
        self._clock = time.pthread_getcpuclockid(self._thread) if sys.platform == "linux" else None
        self._last = self._sample()
        self._children_cpu: float | None = None

    def has_worked(self, may_spin: bool) -> bool:
        """Since the last call. With `may_spin`, as in waiting for a GPU, CPU time counts only if the code has moved."""
        before, now = self._last, self._sample()
        self._last, seconds = now, now.clock - before.clock
        threads_cpu = now.threads_cpu - before.threads_cpu
        computes = now.own_cpu - before.own_cpu > _OWN_SHARE * seconds or threads_cpu > _HELPERS_SHARE * seconds
        waits_for_a_live_disk = now.disk_wait[0] and now.disk_wait != before.disk_wait
        has_moved = not may_spin or now.places != before.places
        threads_bytes = now.threads_bytes - before.threads_bytes
        transfers = now.own_bytes > before.own_bytes or threads_bytes > _HELPERS_BYTES_A_SECOND * seconds
        if (computes and has_moved) or waits_for_a_live_disk or transfers:
            self._children_cpu = None
            return True
        # Finding the children means reading all of /proc, so it is the last resort.
        earlier, self._children_cpu = self._children_cpu, _cpu_of_descendants()
        return earlier is not None and self._children_cpu - earlier > _HELPERS_SHARE * seconds

    def stack(self) -> str:
        frames = list(_frames(sys._current_frames().get(self._thread)))[:_FRAMES_SHOWN]
        return "\n".join(f'  File "{file}", line {line}, in {name}' for file, line, name in reversed(frames))

    def is_in_collective(self) -> bool:
        file, _, _ = next(_frames(sys._current_frames().get(self._thread)), ("", 0, ""))
        return file.endswith(_COLLECTIVES)

    def _sample(self) -> _Sample:
        process = time.process_time() - time.thread_time()
        own = process if self._clock is None else time.clock_gettime(self._clock)
        status = _fields(self._proc / "status")
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        return _Sample(
            time.monotonic(),
            own,
            process - own,
            _bytes_moved(self._proc),
            _bytes_moved(Path("/proc/self")) - _bytes_moved(Path("/proc/thread-self")),
            (status.get("State", "").startswith("D"), int(status.get("voluntary_ctxt_switches", 0))),
            frozenset((thread, id(frame.f_code), frame.f_lasti) for thread, frame in frames.items()),
        )


def _frames(innermost: FrameType | None) -> Iterator[tuple[str, int, str]]:
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        yield frame.f_code.co_filename, line, frame.f_code.co_name


def _fields(path: Path) -> dict[str, str]:
    try:
        lines = path.read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _bytes_moved(folder: Path) -> int:
    traffic = _fields(folder / "io")
    return int(traffic.get("rchar", 0)) + int(traffic.get("wchar", 0))


def _statistics(process: object) -> list[bytes]:
    """From the state on: the parent is at 1, its own CPU ticks at 11 and 12, and its ended children's at 13 and 14."""
    return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()


def _cpu_of_descendants() -> float:
    """In seconds, with those that have already ended."""
    children: dict[int, list[tuple[int, int]]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            fields = _statistics(folder.name)
            children.setdefault(int(fields[1]), []).append((int(folder.name), sum(map(int, fields[11:15]))))
    ticks, parents = 0, [os.getpid()]
    while parents:
        for child, used in children.pop(parents.pop(), ()):
            ticks += used
            parents.append(child)
    ended = os.times()
    return ticks / os.sysconf("SC_CLK_TCK") + ended.children_user + ended.children_system


def start_sentinel(
    connections: list[socket.socket], interval: float, timeout: float
) -> "subprocess.Popen[bytes] | None":
    """The worker must write to its standard input at each beat."""
    if sys.platform != "linux" or not connections:
        return None
    descriptors = [connection.fileno() for connection in connections]
    arguments = map(str, (os.getpid(), interval, timeout, *descriptors))
    # In its own session, it is not stopped or ended along with the worker's process group.
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", __file__, *arguments],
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
    used, silence = _statistics(worker)[11:13], 0.0
    while os.getppid() == worker:
        has_beaten = bool(select.select([0], [], [], 2 * interval)[0])
        if has_beaten and not os.read(0, 4096):
            return
        before, used = used, _statistics(worker)[11:13]
        silence = 0.0 if has_beaten else silence + 2 * interval
        if silence >= timeout and len(hangups.poll(0)) == len(peers):
            os.kill(worker, signal.SIGKILL)
            return
        if not has_beaten and used != before:
            for peer in peers:
                with contextlib.suppress(OSError):
                    peer.send(BUSY, socket.MSG_DONTWAIT)


if __name__ == "__main__":
    _stand_sentinel(
        int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3]), [socket.socket(fileno=int(n)) for n in sys.argv[4:]]
    )
