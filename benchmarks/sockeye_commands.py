"""Runs several of Sockeye's commands in one process, which saves importing torch for each.

Usage: ``python -m benchmarks.sockeye_commands 'train FLAG...' 'translate FLAG...'``
"""

import importlib
import shlex
import sys

if __name__ == "__main__":
    for command in sys.argv[1:]:
        name, *sys.argv[1:] = shlex.split(command)
        importlib.import_module(f"sockeye.{name}").main()
