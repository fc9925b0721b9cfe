"""Runs several of Sockeye's commands in one process, which saves importing torch for each.

Usage: ``python -m benchmarks.sockeye_commands 'train FLAG...' 'translate FLAG...'``
"""

import importlib.util
import shlex
import sys

if __name__ == "__main__":
    for command in sys.argv[1:]:
        name, *sys.argv[1:] = shlex.split(command)
        # In Sockeye 3.0 the plain names are still MXNet's.
        suffix = "_pt" if importlib.util.find_spec(f"sockeye.{name}_pt") else ""
        importlib.import_module(f"sockeye.{name}{suffix}").main()
