"""Bringing the progress record of a stopped decoding job up to date."""

from typing import Any

PROGRESS_FORMAT = 2


def migrate_progress(record: dict[str, Any]) -> dict[str, Any]:
    """The content of an ``OUTPUT.progress`` file, in the newest format."""
    if record["format"] == 1:
        # It has no checksum of the output.
        record = record | {"format": 2, "done": record["done"] | {"crc32": None}}
    return record
