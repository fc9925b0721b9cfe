"""The real launcher."""

import contextlib
import json
import os
import re
import signal

import pytest

from sockeye_like import UserError
from sockeye_like.train import main
from sockeye_like.training.distributed import process_group
from test.helpers.processes import finish, free_port, on_one_machine, succeed, torchrun, wait_until
from test.helpers.runs import assert_same_run

TRAIN = "-m", "sockeye_like.train"


@pytest.mark.long
def test_a_signal_saves_and_a_killed_worker_is_restarted(run):
    flags = "--max-updates 100000 --checkpoint-interval 20 --overwrite-output"
    launcher = "--max-restarts", 1, "--signals-to-handle", "SIGTERM,SIGINT,SIGUSR1"
    with torchrun(*on_one_machine(2), *launcher, *TRAIN, *run.words(flags)) as agent:
        wait_until(lambda: run.states() or agent.poll() is not None)
        worker = re.search(r"is process (\d+)", (run.folder / "secondary_worker_logs" / "1.log").read_text())
        os.kill(int(worker[1]), signal.SIGKILL)
        wait_until(lambda: re.search("(?s)Resuming.*Checkpoint ", run.log) or agent.poll() is not None)
        agent.send_signal(signal.SIGUSR1)
        _, output = finish(agent)
    (saved_at,) = re.findall(r"SIGUSR1.*saved.*update (\d+).*without --overwrite-output", output)
    assert "wipes nothing" in output
    unbroken = run.beside("unbroken")
    for each_run in (run, unbroken):
        succeed(2, main, each_run.words(f"--checkpoint-interval 20 --max-updates {int(saved_at) + 3}"))
    assert_same_run(run, unbroken)


def test_a_users_error_is_printed_once(run):
    with torchrun(*on_one_machine(3), *TRAIN, *run.words("--num-layers many")) as agent:
        status, output = finish(agent)
    assert status and len(re.findall("--num-layers.*'many'", output)) == 1 and re.search(r"exitcode\s*: 2", output)


@pytest.mark.long
def test_two_machines_on_loopback(run):
    together, port = run.beside("together"), free_port()
    succeed(2, main, together.words("--max-updates 7"))

    def node(index):
        place = "--nnodes", 2, "--node-rank", index, "--master-addr", "127.0.0.1", "--master-port", port
        return torchrun(*place, *TRAIN, *run.words("--max-updates 7"))

    with node(0) as first, node(1) as second:
        ends = [finish(first), finish(second)]
    assert [status for status, _ in ends] == [0, 0], ends
    assert_same_run(run, together)
    launch = json.loads((run.folder / "launches.jsonl").read_text())
    assert (launch["workers"], launch["updates"], launch["hardware"][0]["devices"]) == (2, 7, ["cpu", "cpu"])
    assert " --nnodes 2 " in launch["torchrun"] and "-m sockeye_like.train -s" in launch["command"]


@pytest.mark.parametrize(
    ("words", "variable", "is_refused"),
    [
        ("--nnodes 1:2 --rdzv-backend c10d", None, True),
        ("--nnodes=2:4 --rdzv_backend=c10d", None, True),
        ("--rdzv-backend c10d", "1:2", True),
        ("--nnodes 2 --rdzv-backend c10d", None, False),
        ("--nnodes 1:2", None, False),
    ],
)
def test_an_elastic_job_that_no_node_could_join_is_refused(run, monkeypatch, words, variable, is_refused):
    monkeypatch.setattr(
        process_group, "torchrun_command", lambda: ["python", "-u", "bin/torchrun", *words.split(), *TRAIN]
    )
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("PET_NNODES", variable or "1")
    if is_refused:
        with pytest.raises(UserError, match="TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"):
            run.train()
    else:
        assert process_group.check_nodes_can_join() is None


@pytest.mark.long
def test_an_elastic_job_grows_and_shrinks_without_wiping_its_run(run, monkeypatch):
    # Otherwise torchrun never tells a node that joins late where its store is.
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    run.train("--max-updates 1 --seed 5")
    port = free_port()

    def node(is_host):
        waits = f"is_host={int(is_host)},last_call_timeout=1,keep_alive_interval=1"
        place = "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--local-addr", "127.0.0.1"
        flags = "--max-updates 100000 --checkpoint-interval 20 --overwrite-output --execution eager"
        return torchrun("--nnodes", "1:2", "--max-restarts", 3, *place, "--rdzv-conf", waits, *TRAIN, *run.words(flags))

    def trains_after(text):
        # The first checkpoint may be that of the update at which it resumed.
        with contextlib.suppress(FileNotFoundError):
            later = run.log[run.log.find(text) :]
            return first.poll() is not None or len(re.findall(r"Checkpoint \d+ at update \d+0:", later)) > 1

    with node(is_host=True) as first:
        wait_until(lambda: trains_after(""))
        with node(is_host=False) as second:
            wait_until(lambda: trains_after("workers: 1 -> 2"))
            second.send_signal(signal.SIGTERM)
            finish(second)
        wait_until(lambda: trains_after("workers: 2 -> 1"))
        first.send_signal(signal.SIGTERM)
        _, output = finish(first)
    saves, resumes = (re.findall(rf"{text} at update (\d+)", run.log) for text in ("is saved", "Resuming[^\n]*"))
    assert len(saves) == 3 and saves[:2] == resumes and run.log.count("wipes nothing") == 2, output
    # The run that was there before is gone, and the new one is whole.
    assert run.column("updates") == [20 * (number + 1) for number in range(len(run.rows()))]
