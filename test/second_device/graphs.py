"""CUDA graphs. As on a GPU, a replay runs the captured kernels on the captured memory, and no Python."""

import contextlib

from test.second_device import events
from test.second_device.backend import module


class Graph:
    def __init__(self):
        self.kernels = []

    def replay(self):
        events.launch("graph", True)
        for kernel in self.kernels:
            kernel()


@contextlib.contextmanager
def capturing(graph, pool=None, stream=None, capture_error_mode="global"):
    events.captured = graph.kernels
    try:
        yield
    finally:
        events.captured = None


def register():
    module.CUDAGraph, module.graph = Graph, capturing
    module.Stream, module.graph_pool_handle = lambda device: None, lambda: None
    module.stream, module.synchronize = lambda stream: contextlib.nullcontext(), lambda device: None
