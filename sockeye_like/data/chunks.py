"""Reading a stream of lines a chunk at a time, so that memory does not grow with it."""

import itertools
import queue
import threading
from collections.abc import Iterator
from typing import TypeVar

Item = TypeVar("Item")

_PAUSE_SECONDS = 0.05


def in_chunks(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    while chunk := list(itertools.islice(items, size)):
        yield chunk


def as_they_come(lines: Iterator[Item], size: int) -> Iterator[list[Item]]:
    """For a pipe or a terminal: a chunk also ends where the writer pauses, since it may be waiting for the answer."""
    arrived: queue.Queue[Item | Exception | None] = queue.Queue(size)

    def read() -> None:
        try:
            for line in lines:
                arrived.put(line)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    chunk: list[Item] = []
    while True:
        try:
            item = arrived.get(timeout=_PAUSE_SECONDS if chunk else None)
        except queue.Empty:
            yield chunk
            chunk = []
            continue
        if item is None or isinstance(item, Exception):
            break
        chunk.append(item)
        if len(chunk) == size:
            yield chunk
            chunk = []
    if chunk:
        yield chunk
    if item:
        raise item
