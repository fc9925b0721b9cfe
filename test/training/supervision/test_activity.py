import os
import subprocess
import sys

import psutil
import pytest

from sockeye_like.training.supervision.activity import _cpu_of_descendants

WORK = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux")
def test_a_living_grandchilds_work_counts_even_where_other_processes_are_hidden(monkeypatch):
    def opened(path):
        if path.startswith(f"/proc/{os.getppid()}/"):
            raise PermissionError
        return open(path, "rb")

    monkeypatch.setattr("psutil._pslinux.open_binary", opened)
    before, script = _cpu_of_descendants(), f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WORK!r}])"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        used = _cpu_of_descendants() - before
        child.communicate(b"\n")
    assert used > 0.25
