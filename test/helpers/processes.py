"""Real processes for the tests."""

import contextlib
import gc
import multiprocessing
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

TIMEOUT = 240

# Forking from a server that has imported all this saves several seconds a process.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "test.conftest",
        "test.helpers.hf_speech",
        "peft",
        "torch._dynamo",
        "torch.utils.tensorboard",
        "sockeye_like.tasks.custom.job",
        "sockeye_like.tasks.speech.data",
        "sockeye_like.families.whisper.family",
        "sockeye_like.families.asr.family",
        "sockeye_like.tasks.text.data",
        "sockeye_like.families.transformer.family",
        "sockeye_like.families.hf_text.family",
        "sockeye_like.training.distributed.fsdp",
        "sockeye_like.training.run",
    ]
)


def free_port():
    """From below the ports that the system hands out, of which another test could get this one before it is used."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(12_000)))
            return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def rank():
    return int(os.environ.get("RANK", 0))


@dataclass
class Ended:
    statuses: list
    #: What each printed, on either stream
    consoles: list


def in_processes(count, function, *arguments):
    """Call a module-level function in each of `count` workers, with the variables that torchrun would set."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        # While it is bound, the system gives the port to no other test.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port, start = reserved.getsockname()[1], _context.Barrier(count)
        consoles = [Path(folder, str(index)) for index in range(count)]
        processes = [
            _context.Process(target=_child, args=(index, count, port, start, consoles[index], function, arguments))
            for index in range(count)
        ]
        for process in processes:
            process.start()
        try:
            wait_until(lambda: not any(process.is_alive() for process in processes))
        finally:
            for process in processes:
                process.kill()
        return Ended([process.exitcode for process in processes], [path.read_text() for path in consoles])


def succeed(count, function, *arguments):
    ended = in_processes(count, function, *arguments)
    assert ended.statuses == [0] * count, "\n".join(ended.consoles)
    return ended


def _child(index, count, port, start, console, function, arguments):
    from sockeye_like.training.reporting import charts

    # A collection would write to every object of the server, and so copy all its pages.
    gc.freeze()
    charts.draw_plot = lambda *_: None
    descriptor = os.open(console, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if count > 1:
        variables = {"RANK": index, "LOCAL_RANK": index, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        os.environ.update({name: str(value) for name, value in variables.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    # On a busy machine, one worker's imports could outlast a short --worker-timeout.
    start.wait(TIMEOUT)
    function(*arguments)


def python(*words, **options):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, timeout=TIMEOUT, **{"text": True, **options})


@contextlib.contextmanager
def torchrun(*words, **options):
    command = [sys.executable, "-m", "torch.distributed.run", "--monitor-interval", "0.1", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as agent:
        try:
            yield agent
        finally:
            agent.send_signal(signal.SIGTERM)


def on_one_machine(workers):
    return "--nproc_per_node", workers, "--master-addr", "127.0.0.1", "--master-port", free_port()


def finish(agent):
    """Its exit status and all that it printed."""
    output = agent.communicate(timeout=TIMEOUT)[0]
    return agent.returncode, output
