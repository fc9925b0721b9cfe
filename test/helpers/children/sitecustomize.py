"""Python imports this in each process that a test starts."""

import atexit
import gc
import sys

# Collecting all of torch's objects is a quarter of a short command's time. triton would report the rest as leaks.
atexit.register(lambda: "triton" in sys.modules or gc.freeze())
