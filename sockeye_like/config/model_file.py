"""What the ``config`` files of all tasks' model folders have in common."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.config.checksums import check_model_files
from sockeye_like.config.sockeye_file import in_our_terms, is_sockeyes
from sockeye_like.core.errors import UserError

#: Format 2 is that of a tuned pretrained model. All others are still written as format 1.
FORMAT = 2
CONFIG_NAME = "config"
#: In such a model: the key of the ``config`` that describes it, and the folder with transformers' files
PRETRAINED = "pretrained"


def config_bytes(task: str, content: Mapping[str, Any]) -> bytes:
    header = {"format": FORMAT if PRETRAINED in content else 1, "task": task}
    return yaml.safe_dump({**header, **content}, sort_keys=False, default_flow_style=None).encode()


@contextlib.contextmanager
def reading_config(folder: Path) -> Iterator[tuple[dict[str, Any], Path]]:
    """Its content and its path. What goes wrong with the content is reported as damage.

    Every use of a model folder begins here, so this is also where its other small files are checked.
    """
    path = folder / CONFIG_NAME
    if not path.is_file():
        raise UserError(f"{folder} is not a model folder: it has no file '{CONFIG_NAME}'. Give train's --output.")
    try:
        text = path.read_bytes()
        content = in_our_terms(path) if is_sockeyes(text) else yaml.safe_load(text)
        if content["format"] > FORMAT:
            raise UserError(f"{path} has format {content['format']}, but this release reads up to {FORMAT}. Upgrade.")
        check_model_files(folder)
        yield content, path
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). Copy it again.") from error
