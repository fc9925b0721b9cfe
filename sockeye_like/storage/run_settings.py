"""What a run stores of its settings, so that the command that began it can resume it."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import Source
from sockeye_like.storage.migrations import migrate_arguments, migrate_origins

ARGUMENTS_NAME = "args.yaml"
STATE_FOLDER_NAME = "training_state"
#: A pattern for the number in the names of a state's files
STATE_SERIAL = r"(?:\d{6}|[1-9]\d{6})"
#: A file in the state folder that says where each setting came from. It is written when a run begins.
ORIGINS_NAME = "origins.json"
_FORMAT = 1


def origins_json(settings: CommandSettings) -> bytes:
    sources = {name: origin.source.value for name, origin in sorted(settings.origins.items())}
    return json.dumps({"format": _FORMAT, "presets": settings.presets, "sources": sources}, indent=1).encode()


def arguments_as_text(folder: Path) -> dict[str, Any]:
    """The settings of the run that made a model, ours or Sockeye's. A model that was copied without them has none."""
    try:
        # This loader makes no objects of the tags in Sockeye's file.
        return migrate_arguments(dict(yaml.load((folder / ARGUMENTS_NAME).read_bytes(), yaml.BaseLoader)))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}


@dataclass(frozen=True)
class EarlierRun:
    """The settings of a run that has a state to resume from, and where they came from."""

    values: dict[str, Any]
    presets: list[str]
    sources: dict[str, Source]

    @classmethod
    def find(cls, folder: Path, presets: Sequence[str] = (), fixed_names: Collection[str] = ()) -> "EarlierRun | None":
        """`presets` and `fixed_names` describe the resuming command, for `migrate_origins`.

        Damaged files give None. Whether the run can be resumed is decided by its state, which holds the values too.
        """
        try:
            names = (path.name for path in (folder / STATE_FOLDER_NAME).iterdir())
            if not any(re.fullmatch(rf"state\.{STATE_SERIAL}\.pt", name) for name in names):
                return None
            values = migrate_arguments(dict(yaml.safe_load((folder / ARGUMENTS_NAME).read_bytes())))
            path = folder / STATE_FOLDER_NAME / ORIGINS_NAME
            origins = migrate_origins(json.loads(path.read_bytes()) if path.exists() else None, presets, fixed_names)
            sources = {name: Source(source) for name, source in origins["sources"].items()}
            return cls(values, origins["presets"], sources)
        except (OSError, yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError):
            return None
