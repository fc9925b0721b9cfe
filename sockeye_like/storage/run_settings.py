"""Defaults, presets and parent models may change, and yet the command that began a run must resume it.

So on a resume, a value that the user did not choose yields to the run's own.
"""

import dataclasses
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.config.command import CommandSettings
from sockeye_like.config.kinds import assigned_values
from sockeye_like.config.options import Change, Origin, Source, as_typed, flag, with_present_names
from sockeye_like.config.reading import Reader

ARGUMENTS_NAME = "args.yaml"
STATE_FOLDER_NAME = "training_state"
#: A pattern for the number in the names of a state's files
STATE_SERIAL = r"(?:\d{6}|[1-9]\d{6})"
#: In place of an input's identity, where that input is gone and the resumed run no longer needs it
AS_RECORDED = "as the run has recorded it"
#: In the state folder. It is written once, when a run begins; runs of release 0.1 have none.
ORIGINS_NAME = "origins.json"
_FORMAT = 1
_NOT_CHOSEN = (Source.PRESET, Source.PARENT)


def origins_json(settings: CommandSettings) -> bytes:
    sources = {name: origin.source.value for name, origin in sorted(settings.origins.items())}
    return json.dumps({"format": _FORMAT, "presets": settings.presets, "sources": sources}, indent=1).encode()


def arguments_as_text(folder: Path) -> dict[str, Any]:
    """Those of the run that made a model, ours or Sockeye's. A model that was copied without them has none."""
    try:
        # This loader makes no objects of the tags in Sockeye's file.
        return dict(yaml.load((folder / ARGUMENTS_NAME).read_bytes(), yaml.BaseLoader))
    except (OSError, yaml.YAMLError, TypeError, ValueError):
        return {}


@dataclass(frozen=True)
class EarlierRun:
    values: dict[str, Any]
    #: Both are None where the run has not recorded them.
    presets: list[str] | None = None
    sources: dict[str, Source] | None = None

    @classmethod
    def find(cls, folder: Path) -> "EarlierRun | None":
        """These files only help. Whether the run can be resumed is decided by its state, which holds the values too."""
        try:
            names = (path.name for path in (folder / STATE_FOLDER_NAME).iterdir())
            if not any(re.fullmatch(rf"state\.{STATE_SERIAL}\.pt", name) for name in names):
                return None
            run = cls(dict(yaml.safe_load((folder / ARGUMENTS_NAME).read_bytes())))
            if not (path := folder / STATE_FOLDER_NAME / ORIGINS_NAME).exists():
                return run
            origins = json.loads(path.read_bytes())
            return cls(run.values, origins["presets"], {key: Source(one) for key, one in origins["sources"].items()})
        except (OSError, yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError):
            return None

    def read_defaults_as_it_did(self, reader: Reader[Any]) -> None:
        """Release 0.1 took a value that equals its default for one that was not given."""
        if self.sources is None:
            for name, declared in reader.flags.options.items():
                if reader.values[name] == declared.default:
                    reader.origins[name] = dataclasses.replace(reader.origins[name], is_explicit=False)

    def keep_own_values(self, reader: Reader[Any]) -> None:
        task = reader.values["task"]
        if self.values.get("task") != task:
            return
        stored = with_present_names(reader.flags.types[task], self.values)
        for name, declared in reader.flags.options.items():
            # A setting that is newer than the run has the default there.
            now, own = as_typed(reader.values[name]), stored.get(name, declared.default)
            if now != as_typed(own) and self._yields(name, reader):
                origin = reader.origin(name)
                giver = f"the preset {origin.name}" if origin.name else f"the {origin.source.value}"
                reader.take(name, own, Origin(Source.RUN, origin.layer), ARGUMENTS_NAME)
                reader.notice(f"{flag(name)} stays {as_typed(own)}, as in the resumed run, though {giver} has {now}.")

    def _yields(self, name: str, reader: Reader[Any]) -> bool:
        change, source = reader.flags.options[name].change, reader.origin(name).source
        if change not in (Change.NEVER, Change.ON_RESUME):
            return False
        if change is Change.NEVER and source is Source.DEFAULT and (self.sources or {}).get(name) is Source.DEFAULT:
            # The default itself has changed since.
            return True
        if self.presets not in (None, reader.presets):
            # Naming another preset is a choice of the user's.
            return source is Source.PARENT
        if source is not Source.DEFAULT:
            return source in _NOT_CHOSEN
        # A preset may have set it then, and no longer does.
        if self.sources is None:
            return bool(reader.presets) and change is Change.NEVER
        return self.sources.get(name) in _NOT_CHOSEN


HIDDEN = "***"

_NAME = r"(?:TOKEN|KEY|SECRET|PASS|PASSWORD|PASSWD|CREDENTIALS?|AUTH)(?:[_-][\w-]*)?"
#: The value of an assignment ends where the next one of --env begins.
_ASSIGNMENT = re.compile(rf"({_NAME}=).*?(?=,\s*[A-Za-z_][\w.-]*=|\Z)", re.IGNORECASE | re.DOTALL)
_FLAG = re.compile(rf"--[\w-]*{_NAME}", re.IGNORECASE)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def masked(text: str) -> str:
    return _LOGIN_IN_URL.sub(HIDDEN, _ASSIGNMENT.sub(rf"\1{HIDDEN}", text))


def masked_words(words: Sequence[str]) -> list[str]:
    """The command line of a user's script may also have flags such as ``--api-key``."""
    pairs = itertools.pairwise(["", *words])
    return [HIDDEN if _FLAG.fullmatch(before) and not word.startswith("--") else masked(word) for before, word in pairs]


def without_secrets(assignments: str | None) -> str | None:
    """The value of --env. A masked assignment would be taken literally by ``--config args.yaml``, so it is left out."""
    parts = map("=".join, assigned_values(assignments).items()) if assignments else ()
    return ",".join(part for part in parts if masked(part) == part) or None
