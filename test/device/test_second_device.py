"""Runs the cases of `test.second_device`, which need processes of their own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from test import second_device

FOLDER = Path(second_device.__file__).parent


@pytest.mark.long
@pytest.mark.skipif(not second_device.torch_has_the_hooks(), reason="this torch cannot be given a device from Python")
@pytest.mark.parametrize("half", [0, 1])
def test_on_the_second_device(half, tmp_path):
    files = sorted(FOLDER.glob("cases_*.py"))[half::2]
    plugins = ["-p", "test.second_device.plugin", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *plugins, "-q", "--tb=short", f"--basetemp={tmp_path}/cases"]
    result = subprocess.run([*command, *files], cwd=FOLDER.parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_only_one_module_of_the_product_names_cuda():
    """The second device would take the CPU's side of any other branch on it."""
    package = FOLDER.parents[1] / "sockeye_like"
    pattern = re.compile(r"""torch\.cuda\b|\.is_cuda\b|\.cuda\(|["']cuda["':]""")
    naming = [path.relative_to(package) for path in package.rglob("*.py") if pattern.search(path.read_text())]
    assert naming == [Path("device/cuda.py")]
