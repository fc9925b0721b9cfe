"""Runs train with the given flags, and prints its resident memory every five minutes.

Usage: ``python -m benchmarks.memory FLAG...``
"""

import re
import subprocess
import sys
from pathlib import Path

MINUTES = 5


def main() -> None:
    with subprocess.Popen([sys.executable, "-m", "sockeye_like.train", *sys.argv[1:]]) as run:
        minutes = 0
        while True:
            try:
                sys.exit(run.wait(60 * MINUTES))
            except subprocess.TimeoutExpired:
                minutes += MINUTES
            status = Path(f"/proc/{run.pid}/status").read_text()
            now, peak = (int(re.findall(rf"{key}:\s+(\d+)", status)[0]) // 1024 for key in ("VmRSS", "VmHWM"))
            print(f"{minutes} minutes: {now:,} MB, peak {peak:,} MB", flush=True)


if __name__ == "__main__":
    main()
