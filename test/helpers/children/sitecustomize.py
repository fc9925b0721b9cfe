"""Python imports this in each process that a test starts."""

import atexit
import gc
import sys

# At the usual threshold, collecting is a quarter of the time that importing torch takes.
gc.set_threshold(50_000, 20, 100)
# Collecting all of torch's objects is a quarter of a short command's time. triton would report the rest as leaks.
atexit.register(lambda: "triton" in sys.modules or gc.freeze())
