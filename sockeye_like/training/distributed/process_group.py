"""Setting up the process group of the workers that torchrun started, and dividing the CPU cores among them."""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sockeye_like.core.errors import RunFailed, UserError
from sockeye_like.device import cuda
from sockeye_like.device.devices import allowed_cores, choose_device, usable_cores, using_device
from sockeye_like.device.options import DeviceOptions
from sockeye_like.process.logs import worker_logger
from sockeye_like.process.torchrun import torchrun_command
from sockeye_like.training.distributed.workers import Workers, is_lost_contact
from sockeye_like.training.options import TrainerSettings

#: Once all have joined, the heartbeat decides. torch's timeout cannot tell a long decoding from a hang.
COLLECTIVE_TIMEOUT = timedelta(days=30)
_DECODING_TIMEOUT = timedelta(hours=1)
_POLL_SECONDS = 0.02
_JOIN_ADVICE = "Look at the output of those workers for the cause. If they are only slow, raise --worker-timeout."
_NCCL_ADVICE = "Check the firewall, NCCL_SOCKET_IFNAME and the size of /dev/shm. NCCL_DEBUG=INFO shows more."
_UNSHARED_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_PROGRAM_ENDINGS = ("torchrun", "distributed.run", "distributed.launch", "distributed/run.py")

#: The two ends of a connection, this process's first, as host and port
Ends = tuple[tuple[str, int], tuple[str, int]]


@dataclass(frozen=True)
class Group:
    workers: Workers
    #: This worker's address on the network that gloo has chosen
    host: str = ""
    #: Makes this worker's collectives over gloo fail, and the others' too. Any thread may call it.
    disconnect: Callable[[], None] = lambda: None
    #: The process groups that were made for this run, and so have the timeout of joining
    made_here: Sequence[dist.ProcessGroup] = ()

    def lift_timeouts(self) -> None:
        """Call it once a heartbeat watches the workers."""
        for group in self.made_here:
            group.set_timeout(COLLECTIVE_TIMEOUT)


def global_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ["RANK"]) if _is_launched() else 0


@contextlib.contextmanager
def process_group(settings: TrainerSettings) -> Iterator[Group]:
    """A process group that the caller has made is used and left in place; one made here is destroyed at the end."""
    options, timeout = settings.device, settings.worker_timeout
    in_a_group = dist.is_initialized() or _is_launched()
    if settings.dist and not in_a_group:
        raise UserError("--dist needs torchrun: torchrun --nproc_per_node 4 -m sockeye_like.train ...")
    check_nodes_can_join()
    device = choose_device(options, int(os.environ.get("LOCAL_RANK", 0)) if in_a_group else 0)
    with contextlib.ExitStack() as stack:
        with explaining_join_errors():
            group, share = _join(device, timeout, stack) if in_a_group else (Group(Workers(device)), None)
        workers = group.workers
        stack.enter_context(using_device(device, options.tf32, options.threads or share))
        worker_logger.info(
            "Worker %d of %d is process %d on %s; device %s, threads %d.",
            *(workers.rank, workers.count, os.getpid(), socket.gethostname(), device, torch.get_num_threads()),
        )
        try:
            yield group
        except BaseException:
            # The caller may catch this and live on, and the others must not wait for it.
            group.disconnect()
            raise


@contextlib.contextmanager
def decoding_group(options: DeviceOptions) -> Iterator[Workers]:
    """Joins launched workers that exchange only text. They have no heartbeat, so a long wait counts as a failure."""
    device, rank = choose_device(options, int(os.environ.get("LOCAL_RANK", 0))), global_rank()
    try:
        store, count = _rendezvous(_DECODING_TIMEOUT.total_seconds()), int(os.environ["WORLD_SIZE"])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=_DECODING_TIMEOUT)
        workers = Workers(device, rank, count, dist.group.WORLD)
        with using_device(device, options.tf32, options.threads or _share_of_cores(workers)):
            yield workers
    except RuntimeError as error:
        if not is_lost_contact(error):
            raise
        message = "Another worker has ended or does not answer. Run the same command to go on."
        raise RunFailed(f"{message}\n{error}") from None
    dist.destroy_process_group()


@contextlib.contextmanager
def explaining_join_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ConnectionError, TimeoutError) as error:
        if isinstance(error, RuntimeError) and not is_lost_contact(error):
            raise
        raise RunFailed(f"The workers could not all connect. {_JOIN_ADVICE}\n{error}") from None


def check_nodes_can_join() -> None:
    """Unless told otherwise, torchrun publishes its store's address only in the first round of a rendezvous.

    A node that joins later waits for it in vain, and takes the job down. The workers cannot mend that: by then
    torchrun has stopped them.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or not (command := torchrun_command()):
        return
    from torch.distributed.run import get_args_parser, parse_min_max_nnodes

    # The workers' variables do not show the range of nodes. torchrun's own parser knows every way to give it.
    program = next(index for index, word in enumerate(command) if word.endswith(_PROGRAM_ENDINGS))
    options, _ = get_args_parser().parse_known_args(command[program + 1 :])
    fewest, most = parse_min_max_nnodes(options.nnodes)
    if fewest < most and options.rdzv_backend != "static" and not options.standalone:
        raise UserError(
            f"This elastic job (--nnodes {options.nnodes}) would fail when a node joins, because torchrun does not "
            f"tell a late node where its store is. On every node, start torchrun with {_UNSHARED_STORE}=1 in its "
            "environment. --env comes too late for that."
        )


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _join(device: torch.device, timeout: float, stack: contextlib.ExitStack) -> tuple[Group, int | None]:
    """Returns the group and this worker's share of the cores. No heartbeat runs yet, so every wait has a timeout."""
    limit, made_here = timedelta(seconds=timeout), []
    store = None if dist.is_initialized() else _rendezvous(timeout)
    earlier = _open_connections()
    if store is not None:
        rank, count = global_rank(), int(os.environ["WORLD_SIZE"])
        if cuda.is_gpu(device):
            # Given a device_id, NCCL would connect here, and no timeout ends that.
            dist.init_process_group("nccl", store=store, rank=rank, world_size=count, timeout=limit)
            # Destroying an NCCL group waits for the other workers, which after a failure are stuck in a collective.
            stack.push(lambda failure, *_: None if failure else dist.destroy_process_group())
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=limit)
            stack.callback(dist.destroy_process_group)
        made_here.append(dist.group.WORLD)
    control, background = (dist.new_group(backend="gloo", timeout=limit) for _ in range(2))
    for made in (control, background):
        stack.callback(dist.destroy_process_group, made)
    workers = Workers(device, dist.get_rank(), dist.get_world_size(), control, background)
    gloo, share = _GlooConnections(workers, earlier), _share_of_cores(workers)
    workers.lockstep_groups += filter(None, (dist.group.WORLD, control))
    _try_exchange(workers, timeout)
    return Group(workers, gloo.host, gloo.cut, list(filter(None, (*made_here, control, background)))), share


def _try_exchange(workers: Workers, timeout: float) -> None:
    """NCCL connects in its first collective, and behind a firewall that never returns. So a thread waits for it."""
    outcomes: list[str] = []

    def exchange() -> None:
        try:
            with cuda.as_current(workers.device):
                number = torch.ones(1, device=workers.device)
                dist.all_reduce(number)
                number.item()
            outcomes.append("")
        except Exception as error:
            outcomes.append(f"Worker {workers.rank}: {error}")

    thread, deadline = threading.Thread(target=exchange, daemon=True), _polling(timeout)
    thread.start()
    backend = cuda.collective_backend(workers.device)
    advice = _NCCL_ADVICE if cuda.is_gpu(workers.device) else _JOIN_ADVICE
    while True:
        is_late = next(deadline, "over") == "over"
        states = workers.gather((outcomes[0] if outcomes else None, is_late))
        if errors := [outcome for outcome, _ in states if outcome]:
            raise RunFailed("\n".join([f"The workers could not connect over {backend}. {advice}", *errors]))
        if all(outcome is not None for outcome, _ in states):
            return
        if any(late for _, late in states):
            raise RunFailed(f"The workers did not connect over {backend} within {timeout:g} seconds. {advice}")


def _rendezvous(timeout: float) -> dist.Store:
    """Works as torch's ``env://`` does, but can name the workers that are missing."""
    rank, count = global_rank(), int(os.environ["WORLD_SIZE"])
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=not rank and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True",
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,
        use_libuv=os.environ.get("USE_LIBUV", "1") == "1",
    )
    prefix = _ask_for_prefix(store, rank, timeout) if rank else _hand_out_prefix(store, count, timeout)
    return dist.PrefixStore(prefix, store)


def _hand_out_prefix(store: dist.Store, count: int, timeout: float) -> str:
    """torchrun's store outlives a restart and a first call of train, and still holds the addresses of dead sockets.

    Restart counts differ between machines, so rank zero hands a new prefix to whoever asks under a new name.
    """
    prefix, missing = uuid.uuid4().hex, list(range(1, count))
    for _ in _polling(timeout):
        if not (missing := [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]):
            store.set(f"{prefix}/missing", "none")
            return prefix
        for asking in (f"sockeye_like/asking/{rank}" for rank in missing):
            if store.check([asking]):
                store.set(f"sockeye_like/answer/{store.get(asking).decode()}", prefix)
    names = " and ".join(f"Worker {rank}" for rank in missing)
    store.set(f"{prefix}/missing", names)
    # The store may live in this process, and the others have yet to read that.
    time.sleep(1)
    raise _not_joined(names, timeout)


def _ask_for_prefix(store: dist.Store, rank: int, timeout: float) -> str:
    def from_rank_zero(key: str, seconds: float) -> str:
        if not any(store.check([key]) for _ in _polling(seconds)):
            raise _not_joined("Worker 0", timeout)
        return store.get(key).decode()

    name = uuid.uuid4().hex
    store.set(f"sockeye_like/asking/{rank}", name)
    prefix = from_rank_zero(f"sockeye_like/answer/{name}", timeout)
    store.set(f"{prefix}/joined/{rank}", "yes")
    # Rank zero's own wait must run out first, since it knows who is missing.
    if (missing := from_rank_zero(f"{prefix}/missing", timeout + 5)) != "none":
        raise _not_joined(missing, timeout)
    return prefix


def _polling(seconds: float) -> Iterator[None]:
    """Time for which this process is suspended does not count."""
    while seconds > 0:
        start = time.monotonic()
        yield
        time.sleep(_POLL_SECONDS)
        seconds -= min(time.monotonic() - start, 1.0)


def _not_joined(names: str, timeout: float) -> RunFailed:
    return RunFailed(f"{names} did not join within {timeout:g} seconds. {_JOIN_ADVICE}")


def _share_of_cores(workers: Workers) -> int | None:
    """None leaves torch's own choice: for a lone worker, on a GPU, or where the user has set OMP_NUM_THREADS."""
    cores = allowed_cores()
    host = socket.gethostname()
    sharers = sum(other == host and bool(used & cores) for other, used in workers.gather((host, cores)))
    # torchrun sets it to 1 when it starts several workers, however many cores that leaves idle.
    set_by_torchrun = "1" if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 else None
    if sharers == 1 or workers.device.type != "cpu" or os.environ.get("OMP_NUM_THREADS") not in (None, set_by_torchrun):
        return None
    return max(1, usable_cores() // sharers)


class _GlooConnections:
    """gloo cannot abort a collective, but one fails at once, on both sides, when its connections are shut down."""

    def __init__(self, workers: Workers, earlier: set[Ends]) -> None:
        """`earlier` were open before the groups were made. Of the rest, ours are those that lead to another worker."""
        # gloo may connect lazily.
        workers.gather(None)
        workers.for_background().gather(None)
        new = _open_connections() - earlier
        everyones = set().union(*workers.gather(new))
        self._connections = {(here, there) for here, there in new if (there, here) in everyones}

    @property
    def host(self) -> str:
        """This worker's address on the network that gloo has chosen."""
        return min(self._connections)[0][0] if self._connections else socket.gethostname()

    def cut(self) -> None:
        for ends, connection in _tcp_sockets() if self._connections else ():
            if ends in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)


def _open_connections() -> set[Ends]:
    return {ends for ends, _ in _tcp_sockets()}


def _tcp_sockets() -> Iterator[tuple[Ends, socket.socket]]:
    """Each socket is only lent, until the next is asked for."""
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        try:
            # Claiming that it is non-blocking keeps Python from applying a default timeout, which would change it.
            borrowed = socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=int(name))
        except OSError:
            continue
        try:
            if borrowed.family in (socket.AF_INET, socket.AF_INET6):
                yield (_end(borrowed.getsockname()), _end(borrowed.getpeername())), borrowed
        except OSError:
            continue
        finally:
            borrowed.detach()


def _end(address: Any) -> tuple[str, int]:
    return address[0].removeprefix("::ffff:"), address[1]
