"""The workers' heartbeat, and the verdict when one is frozen, deadlocked or gone.

Rank zero hears every worker, and the others hear rank zero. The heartbeat has its own connections: a collective
would wait for the very worker that is stuck, and torchrun's store falls silent when only torchrun is suspended.
"""

import contextlib
import json
import os
import socket
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from sockeye_like.device.torch_compat import collectives_begun
from sockeye_like.training.distributed.workers import Workers
from sockeye_like.training.supervision.activity import BUSY, Activity, start_sentinel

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
    #: Whether rank zero is frozen or gone, and so cannot log this
    is_rank_zero_lost: bool = False


@dataclass
class _Member:
    name: str
    stack: str = ""
    is_in_collective: bool = False
    #: How many collectives it has begun, by torch's count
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
    """Make it in the thread that trains. From then on no method blocks, and only one thread at a time may call them."""

    def __init__(self, workers: Workers, timeout: float, host: str = "") -> None:
        """`host` is this worker's address, where there are others."""
        connections = _connect(workers, host, timeout) if workers.count > 1 else {}
        self._workers, self._timeout = workers, timeout
        names = workers.gather(f"Worker {workers.rank} (process {os.getpid()} on {socket.gethostname()})")
        self._local = _Member(names[workers.rank])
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
        return self._local.idleness >= self._timeout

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
        local = self._local
        state = {"stack": local.stack, "waits": local.is_in_collective, "works": not local.idleness, "signal": signal}
        state["begun"] = local.collectives_begun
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
        local, workers = self._local, self._workers
        local.stack, local.is_in_collective = self._activity.stack(), self._activity.is_in_collective()
        local.collectives_begun = sum(map(collectives_begun, workers.lockstep_groups))
        local.idleness += seconds
        self._window += seconds
        if workers.collectives != self._collectives:
            local.idleness, self._collectives = 0.0, workers.collectives
        if self._window >= _WINDOW * self._timeout:
            self._window = 0.0
            if self._activity.has_worked(may_spin=workers.device.type != "cpu" and not workers.is_in_local_work):
                local.idleness = 0.0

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
            self.announce(Verdict(text, _stacks([peer]), is_rank_zero_lost=not rank))

    def _judge(self) -> None:
        span, members = f"{self._timeout:g} seconds", [self._local, *self._peers.values()]
        if silent := [peer for peer in self._peers.values() if peer.silence >= self._timeout]:
            text = f"{_names(silent)} sent no heartbeat for {span}: frozen, or cut off from the network."
            self.announce(
                Verdict(text, _stacks(silent), is_hang=True, is_rank_zero_lost=not self._workers.is_rank_zero)
            )
        # Whoever is stuck soon makes all others wait. So one that waits is fine for as long as any other works.
        elif self._workers.is_rank_zero and all(member.idleness >= self._timeout for member in members):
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
    """The members that the others wait for.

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
    """Connections by the other end's rank: rank zero has one to each worker, and the others one to rank zero."""
    if not workers.is_rank_zero:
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
