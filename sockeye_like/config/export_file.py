"""What an export records for this program, in a folder of its own beside the other program's files."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sockeye_like.core.errors import UserError

FORMAT = 1
OWN_FOLDER = "sockeye-like"
RECORD_NAME, SHORTLIST_NAME = f"{OWN_FOLDER}/export.json", f"{OWN_FOLDER}/shortlist"
CTRANSLATE2_WEIGHTS = "model.bin"
#: By ``--format``
PROGRAMS = {"ctranslate2": "CTranslate2", "transformers": "transformers", "native": "sockeye_like"}


@dataclass(frozen=True)
class Export:
    folder: Path
    kind: str
    dtype: str
    #: The settings of `LanguageOptions` that it was exported with
    languages: dict[str, Any]
    has_shortlist: bool

    @property
    def description(self) -> Path:
        """The model that it was made from, ours or transformers'. Only that of a native export has weights."""
        return self.folder if self.kind == "native" else self.folder / OWN_FOLDER

    def to_json(self) -> bytes:
        content = {"format": FORMAT, **{name: value for name, value in vars(self).items() if name != "folder"}}
        return json.dumps(content, indent=1).encode()

    @classmethod
    def find(cls, name: str | Path) -> "Export | None":
        if not (path := Path(name, RECORD_NAME)).is_file():
            return None
        try:
            content = json.loads(path.read_bytes())
            if (number := content.pop("format")) > FORMAT:
                raise UserError(f"{path} has format {number}, but this release reads up to {FORMAT}. Upgrade.")
            if content["kind"] not in PROGRAMS or not isinstance(content["languages"], dict):
                raise ValueError(content)
            return cls(Path(name), **content)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UserError(f"{path} is damaged. Copy the export again.") from error
