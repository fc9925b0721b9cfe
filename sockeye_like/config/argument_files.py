"""Reading YAML files of flag values: the user's, and the packaged presets.

Scalars stay text until their flag's kind reads them: YAML 1.1 itself takes ``6:6`` for 366 and ``1e-3`` for a string.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.core.errors import UserError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 8
MAX_ENTRIES = 1000
_QUOTING = "Put a value with {braces}, a colon or a backslash in single quotes."
#: In a checkout it is a link to ``arguments/``, which a build copies.
PRESET_FOLDER = Path(__file__).parent.parent / "presets"


@dataclass(frozen=True)
class Entry:
    key: str
    value: Any
    where: str


def presets() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(PRESET_FOLDER.glob("*/*.yaml"))}


def preset_named(path: str) -> str | None:
    """The preset that `path` names, by its name or by its place. A file of the user's goes before a name."""
    if os.path.isfile(path):
        return next((name for name, packaged in presets().items() if packaged.samefile(path)), None)
    name = path.removesuffix(".yaml")
    return name if name in presets() else None


def read_argument_file(path: str) -> list[Entry]:
    preset = preset_named(path)
    root = _compose(str(presets()[preset]) if preset else path)
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{path} must hold lines of the form 'name: value', such as 'batch_size: 2048'.")
    if len(root.value) > MAX_ENTRIES:
        raise UserError(f"{path} has over {MAX_ENTRIES:,} settings, which is more than there are.")
    entries = []
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        if isinstance(value, yaml.SequenceNode):
            content: Any = [_scalar(item, where) for item in value.value]
        else:
            content = _scalar(value, where)
        entries.append(Entry(str(_scalar(key, where)), content, where))
    return entries


def _scalar(node: yaml.Node, where: str) -> str | None:
    if not isinstance(node, yaml.ScalarNode):
        raise UserError(
            f"{where}: settings are not nested. Write each flag as 'name: value' with no indent. {_QUOTING}"
        )
    if node.tag == "tag:yaml.org,2002:null":
        return None
    # JSON spells an emoji as two surrogates, which PyYAML leaves apart.
    return str(node.value).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _compose(path: str) -> yaml.Node | None:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        known = f" The presets for train are {', '.join(presets())}." if isinstance(error, FileNotFoundError) else ""
        raise UserError(f"--config: cannot read {path}: {error.strerror}.{known}") from error
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for an argument file.")
    try:
        depth = 0
        for event in yaml.parse(content, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UserError(f"{path} is nested more than {MAX_DEPTH} deep, the limit for an argument file.")
        root: yaml.Node | None = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # The scanner notices a missing colon or quote only on a later line.
        mark = (isinstance(error, yaml.scanner.ScannerError) and error.context_mark) or error.problem_mark
        raise UserError(
            f"{path}, line {mark.line + 1 if mark else 1}: not valid YAML ({error.problem}). Write 'name: value', "
            f"with plain spaces and no tabs. {_QUOTING}"
        ) from error
    except (ValueError, OverflowError) as error:
        raise UserError(f"{path} has an escape that is no character. {_QUOTING}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    return root
