"""What the trainer's tests share."""

import json
import re

from sockeye_like import Metric

HALF = [f"--amp --amp-dtype {dtype} --amp-level {level}" for dtype in ("bfloat16", "float16") for level in ("O1", "O2")]
#: By this metric, no checkpoint after the first improves.
FLAT = [Metric("flat", lambda *_: 1.0)]


def launches(run):
    return [json.loads(line) for line in (run.folder / "launches.jsonl").read_text().splitlines()]


def resumed_at(run):
    """The updates from which launches have gone on."""
    return [launch["first_update"] for launch in launches(run) if launch["first_update"]]


def rolled_back_to(run):
    """The checkpoints to which plateaus have taken the run back."""
    return [int(number) for number in re.findall(r"\bback\b.*checkpoint (\d+)", run.log)]
