"""The tutorial's commands, as they stand and in order, against the output that the page shows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from test.helpers import ROOT
from test.helpers.processes import TIMEOUT

#: The last section needs a download.
PAGE, _ = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8").split("\n## Next: real data\n")
#: Commands, each with the output that follows it, if any does
STEPS = re.findall(r"```sh\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE, re.DOTALL)

NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
#: Numbers of the training log that differ between CPUs
MEASURED = rf"(?:(?<=loss )|(?<=norm )|(?<=-train )|(?<=-val )|(?<=perplexity )){NUMBER}|\d+(?= tokens/s)"


def shows(shown, printed):
    """A line of `...` stands for any lines, and `...` within a line for any text. All else must be there exactly."""
    pattern = ""
    for line in shown.splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*"
        else:
            parts = (NUMBER.join(map(re.escape, re.split(MEASURED, part))) for part in line.split("..."))
            pattern += ".*".join(parts) + "\n"
    return bool(re.fullmatch(pattern, printed))


@pytest.mark.parametrize(
    ("printed", "matches"),
    [
        ("Start\n20 pairs: loss 1.5, 900 tokens/s; best\n", True),
        ("20 pairs: loss 2e-05, 31 tokens/s; worst\n", True),
        ("21 pairs: loss 1.5, 900 tokens/s; best\n", False),
        ("20 pairs: loss nan, 900 tokens/s; best\n", False),
        ("20 pairs: loss 1.5, 900 tokens/s; best\nA warning\n", False),
    ],
)
def test_only_measurements_and_gaps_may_differ(printed, matches):
    assert shows("...\n20 pairs: loss 1.5, 900 tokens/s; ...\n", printed) == matches


@pytest.mark.long
def test_the_tutorial(tmp_path):
    assert sum(bool(shown) for _, shown in STEPS) == PAGE.count("```text") > 0
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for commands, shown in STEPS:
        ended = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", commands],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            timeout=TIMEOUT,
        )
        assert ended.returncode == 0 and shows(shown, ended.stdout), f"{commands}\nprinted:\n{ended.stdout}"
    for path in re.findall(r"`(model/[^`]+)`", PAGE):
        assert (tmp_path / path).exists(), path
