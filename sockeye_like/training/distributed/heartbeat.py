"""The workers' heartbeat and signs of life, and the verdict when one is frozen, deadlocked or gone.

A thread of the worker's own looks for them, and when none of its threads can run, a small process beside it does: the
sentinel. That runs this file as a script, so it imports only the standard library.

The primary hears every worker, and the others hear the primary. The connections are the heartbeat's own: a collective
would wait for the very worker that is stuck, and torchrun's store falls silent when only torchrun is suspended.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

from sockeye_like.device.torch_compat import collectives_begun
from sockeye_like.training.distributed.workers import Workers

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


LONGEST_INTERVAL = 1.0
_SECONDS_TO_SAY_HELLO = 5
#: Work is measured over this share of the timeout, so that a background thread's short burst does not pass for it.
_WINDOW = 1 / 20
_ADVICE = "If that was only slow, raise --worker-timeout."


@dataclass(frozen=True)
class Verdict:
    """Why the job cannot go on."""

    text: str
    stacks: str = ""
    #: Whether a worker is stuck. Otherwise one has ended, and the others may be about to end for the same reason.
    is_hang: bool = False
    #: The signal that has stopped that worker, if that is all that happened
    signal: int = 0
    #: Whether the primary is frozen or gone, and so cannot log this
    is_primary_lost: bool = False


@dataclass
class _Member:
    name: str
    stack: str = ""
    is_in_collective: bool = False
    #: By torch's count
    collectives_begun: int = 0
    #: Seconds since it was last heard, and since it last worked
    silence: float = 0.0
    idleness: float = 0.0


@dataclass
class _Peer(_Member):
    connection: socket.socket = field(kw_only=True)
    received: bytes = b""
    unsent: bytes = b""


def beat_interval(timeout: float) -> float:
    return min(LONGEST_INTERVAL, timeout / 10)


class Heartbeat:
    """Made in the thread that trains. From then on no method blocks, and only one thread at a time may call them."""

    def __init__(self, workers: Workers, timeout: float, host: str = "") -> None:
        """`host` is this worker's address, where there are others."""
        connections = _connect(workers, host, timeout) if workers.count > 1 else {}
        self._workers, self._timeout = workers, timeout
        names = workers.gather(f"Worker {workers.rank} (process {os.getpid()} on {socket.gethostname()})")
        self._own = _Member(names[workers.rank])
        self._peers = {rank: _Peer(names[rank], connection=connection) for rank, connection in connections.items()}
        self._connections = list(connections.values())
        for connection in self._connections:
            connection.setblocking(False)
        self._activity = Activity()
        self._window, self._collectives = 0.0, 0
        self._sentinel = start_sentinel(self._connections, beat_interval(timeout), timeout)
        self.verdict: Verdict | None = None
        #: A stop signal that another worker has received, or 0
        self.signal = 0

    @property
    def is_stuck(self) -> bool:
        """Whether this worker itself has done nothing for the length of the timeout."""
        return self._own.idleness >= self._timeout

    def beat(self, seconds: float, signal: int) -> None:
        """`seconds` have passed since the last beat, without any for which this process was suspended."""
        if self._sentinel and self._sentinel.stdin:
            with contextlib.suppress(OSError):
                self._sentinel.stdin.write(b".")
        self._examine_self(seconds)
        for rank, peer in list(self._peers.items()):
            peer.silence += seconds
            peer.idleness += seconds
            self._listen(rank, peer)
        self._judge()
        own = self._own
        state = {"stack": own.stack, "waits": own.is_in_collective, "works": not own.idleness, "signal": signal}
        state["begun"] = own.collectives_begun
        for peer in self._peers.values():
            # Long messages would fill the buffers of a frozen peer, and then it could not be told the verdict.
            self._send(peer, state if peer.silence < 10 * beat_interval(self._timeout) else {})

    def announce(self, verdict: Verdict) -> None:
        """Only the first verdict counts."""
        if not self.verdict:
            self.verdict = verdict
            for peer in self._peers.values():
                self._send(peer, {"verdict": asdict(verdict)})

    def close(self) -> None:
        for peer in self._peers.values():
            self._send(peer, {"done": True})
        if self._sentinel:
            with self._sentinel:
                self._sentinel.kill()
        for connection in self._connections:
            # A forked loader process may hold it too.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_WR)
            connection.close()

    def _examine_self(self, seconds: float) -> None:
        own, workers = self._own, self._workers
        own.stack, own.is_in_collective = self._activity.stack(), self._activity.is_in_collective()
        own.collectives_begun = sum(map(collectives_begun, workers.lockstep_groups))
        own.idleness += seconds
        self._window += seconds
        if workers.collectives != self._collectives:
            own.idleness, self._collectives = 0.0, workers.collectives
        if self._window >= _WINDOW * self._timeout:
            self._window = 0.0
            if self._activity.has_worked(may_spin=workers.device.type != "cpu" and not workers.is_in_own_work):
                own.idleness = 0.0

    def _listen(self, rank: int, peer: _Peer) -> None:
        is_open = True
        try:
            while is_open:
                data = peer.connection.recv(2**16)
                peer.received, is_open = peer.received + data, bool(data)
                peer.silence = 0.0
        except OSError as error:
            is_open = isinstance(error, BlockingIOError)
        if BUSY in peer.received:
            peer.idleness, peer.is_in_collective = 0.0, False
        *lines, peer.received = peer.received.replace(BUSY, b"").split(b"\n")
        for message in map(json.loads, lines):
            if "done" in message:
                del self._peers[rank]
                return
            if "verdict" in message:
                self.announce(Verdict(**message["verdict"]))
            elif message:
                peer.stack, peer.is_in_collective = message["stack"], message["waits"]
                peer.collectives_begun = message["begun"]
                peer.idleness = 0.0 if message["works"] else peer.idleness
                self.signal = self.signal or message["signal"]
        if not is_open:
            del self._peers[rank]
            text = f"{peer.name} is gone: it was killed, or has crashed."
            self.announce(Verdict(text, _stacks([peer]), is_primary_lost=not rank))

    def _judge(self) -> None:
        span, members = f"{self._timeout:g} seconds", [self._own, *self._peers.values()]
        if silent := [peer for peer in self._peers.values() if peer.silence >= self._timeout]:
            text = f"{_names(silent)} sent no heartbeat for {span}: frozen, or cut off from the network."
            self.announce(Verdict(text, _stacks(silent), is_hang=True, is_primary_lost=not self._workers.is_primary))
        # Whoever is stuck soon makes all others wait. So one that waits is fine for as long as any other works.
        elif self._workers.is_primary and all(member.idleness >= self._timeout for member in members):
            # One that has fallen silent is judged above, and more exactly, in a moment.
            if any(member.silence > self._timeout / 2 for member in members):
                return
            if stuck := _holding_up(members):
                text = f"{_names(stuck)} made no progress for {span}: deadlocked, or waiting for something. {_ADVICE}"
            else:
                text = f"{_names(members)} waited in a collective for {span}: deadlocked. {_ADVICE}"
            self.announce(Verdict(text, _stacks(stuck or members), is_hang=True))

    def _send(self, peer: _Peer, message: dict[str, Any]) -> None:
        peer.unsent += json.dumps(message).encode() + b"\n"
        # If the connection is broken, listening finds out.
        with contextlib.suppress(OSError):
            peer.unsent = peer.unsent[peer.connection.send(peer.unsent) :]


def _holding_up(members: Sequence[_Member]) -> Sequence[_Member]:
    """Those that the others wait for.

    NCCL only queues a collective, and the host then waits wherever it next needs the GPU. So a stack cannot tell.
    """
    fewest = min(member.collectives_begun for member in members)
    behind = [member for member in members if member.collectives_begun == fewest]
    outside = [member for member in behind if not member.is_in_collective]
    return outside or (behind if len(behind) < len(members) else [])


def _names(members: Sequence[_Member]) -> str:
    return " and ".join(member.name for member in members)


def _stacks(members: Sequence[_Member]) -> str:
    return "\n".join(f"{member.name} was last seen at:\n{member.stack}" for member in members if member.stack)


def _connect(workers: Workers, host: str, timeout: float) -> dict[int, socket.socket]:
    """Connections by the other end's rank: the primary has one to each worker, and the others one to the primary."""
    if not workers.is_primary:
        address, password = workers.broadcast((("", 0), b""))
        connection = socket.create_connection(address, timeout)
        connection.sendall(password + workers.rank.to_bytes(4))
        return {0: connection}
    peers: dict[int, socket.socket] = {}
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family, backlog=workers.count) as server:
        server.settimeout(timeout)
        _, password = workers.broadcast((server.getsockname()[:2], uuid.uuid4().bytes))
        while len(peers) < workers.count - 1:
            connection, hello = server.accept()[0], b""
            connection.settimeout(_SECONDS_TO_SAY_HELLO)
            with contextlib.suppress(OSError):
                hello = connection.recv(len(password) + 4, socket.MSG_WAITALL)
            if hello[:-4] == password:
                peers[int.from_bytes(hello[-4:])] = connection
            else:
                connection.close()
    return peers
