"""What NCCL does differently from gloo, acted out over gloo. The functions that are no tests run in each worker."""

import contextlib
import re
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sockeye_like.train import main
from sockeye_like.training.distributed import process_group
from sockeye_like.training.progress import Meter
from test.helpers.faults import after_update, hang, impatient_watchdog
from test.helpers.processes import in_processes, rank

TIMEOUT = 3
FLAGS = f"--worker-timeout {TIMEOUT} --max-updates 9 --execution eager"
#: As in NCCL's own errors, the cause comes last.
CAUSE = "No space left in /dev/shm/nccl-x1"


def fail(*_, **__):
    raise dist.DistBackendError(f"NCCL error: unhandled system error\nLast error:\n{CAUSE}")


def failing_later(words, victim):
    with after_update(2, fail) if rank() == victim else contextlib.nullcontext():
        main(words)


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
def test_its_own_words_reach_every_console_and_log(run, victim):
    ended = in_processes(2, failing_later, run.words(f"{FLAGS} --worker-timeout 60"), victim)
    assert ended.statuses == [1, 1] and "Lost contact" not in ended.consoles[victim]
    other_log = (run.folder / "secondary_worker_logs" / "1.log").read_text()
    assert all(CAUSE in text for text in (*ended.consoles, run.log, other_log)), ended.consoles


def connecting_badly(words, mishap):
    def all_reduce(*_, group=None):
        assert group is None
        (mishap if rank() else hang)()

    with mock.patch.object(dist, "all_reduce", all_reduce):
        main(words)


@pytest.mark.long
@pytest.mark.parametrize(
    ("mishap", "flags", "message"),
    [(hang, "", r"connect\D*gloo\D* 3 seconds"), (fail, "--worker-timeout 600", f"Worker 1: .*{CAUSE}")],
)
def test_a_first_exchange_that_hangs_or_fails_ends_every_worker_before_any_work(run, mishap, flags, message):
    ended = in_processes(2, connecting_badly, run.words(f"{FLAGS} {flags}"), mishap)
    assert ended.statuses == [1, 1] and not run.folder.exists()
    assert all(re.search(message, console, re.DOTALL) for console in ended.consoles), ended.consoles


def with_queued_exchanges(words, victim, place):
    """The exchange returns at once, and the host waits when it next reads a result, outside torch.distributed."""
    queued, read, all_reduce = [], Meter.of, dist.all_reduce

    def queue(tensor, group=None, async_op=False):
        if not async_op:
            return all_reduce(tensor, group=group)
        queued.append(all_reduce(tensor.clone(), async_op=True))
        future = torch.futures.Future()
        future.set_result([tensor])
        return mock.Mock(get_future=lambda: future)

    def wait_and_read(losses):
        while not all(work.is_completed() for work in queued):
            time.sleep(0.05)
        return read(losses)

    def hang_in_the_backward_pass():
        def hook(module, inputs, output):
            if isinstance(module, torch.nn.LayerNorm):
                output.register_hook(hang)

        torch.nn.modules.module.register_module_forward_hook(hook)

    mishap = {"between updates": hang, "in the backward pass": hang_in_the_backward_pass}[place]
    with (
        mock.patch.object(dist, "all_reduce", queue),
        mock.patch.object(Meter, "of", wait_and_read),
        # The hang between updates comes after the workers have agreed on the next one.
        mock.patch("sockeye_like.training.preemption.Preemption.requested", lambda _: 0),
        after_update(2, mishap) if rank() == victim else contextlib.nullcontext(),
        impatient_watchdog(exit_after=2),
    ):
        main(words)


@pytest.mark.long
@pytest.mark.parametrize(("victim", "place"), [(2, "between updates"), (0, "in the backward pass")])
def test_only_the_worker_that_hangs_is_blamed(run, victim, place):
    ended = in_processes(3, with_queued_exchanges, run.words(FLAGS), victim, place)
    assert ended.statuses == [1, 1, 1], ended.consoles
    verdict = next(line for line in run.log.splitlines() if "made no progress" in line)
    assert re.findall(r"Worker (\d)", verdict) == [str(victim)]


def test_it_connects_only_under_a_timeout_and_is_destroyed_only_after_success(monkeypatch):
    """Destroying it waits for the other workers, which after a failure are in a collective."""
    monkeypatch.setenv("WORLD_SIZE", "1")
    torchs = mock.Mock(is_initialized=lambda: False, get_rank=lambda: 0, get_world_size=lambda: 1)
    others = ["_rendezvous", "_GlooConnections", "_share_of_cores", "_try_exchange"]
    for fails in (True, False):
        mocked = mock.patch.multiple(process_group, dist=torchs, **dict.fromkeys(others, mock.DEFAULT))
        with mocked, contextlib.suppress(ZeroDivisionError), contextlib.ExitStack() as stack:
            process_group._join(torch.device("cuda"), TIMEOUT, stack)
            if fails:
                raise ZeroDivisionError
        assert (mock.call() in torchs.destroy_process_group.mock_calls) != fails
        assert "device_id" not in torchs.init_process_group.call_args.kwargs
