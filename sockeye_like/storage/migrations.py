"""Bringing stored files up to date as they are opened, so that all other code reads only the newest formats.

Writers write every key. A key that is added gets a line here, with the value that a file without it implies. That is
spelled out, since a setting's default may change. A format's number rises when older code could not read the file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sockeye_like.core.errors import UserError

CONFIG_FORMAT = 2
PREPARED_FORMAT = 3
EXPORT_FORMAT = 1
BEST_LINK_FORMAT = 1

Content = dict[str, Any]

_TEXT_TASKS = ("translation", "lm")
_MODEL_SETTINGS = {"transformer_norm": "layer", "transformer_key_value_heads": [None, None]}
_LANGUAGES: Content = {"source_lang": [], "target_lang": [], "prompt": None, "chat_template": True}
_NATIVE_TEXT_CONFIG = {"vocabulary_selection": None, "length_task": None, "prepending": None}
_TEXT_RECIPE = {
    "clean": False,
    "validation_size": 0,
    "byte_fallback": False,
    "text_augmentation": 0.0,
    "end_of_prepending_tag": None,
    "cleaning": None,
    "inherited": None,
    "extended": False,
    "pretrained": None,
}
_TEXT_INFO = {
    "report": [],
    "warnings": [],
    "dropped": 0,
    "held_out_files": {},
    "has_paragraphs": False,
    "knows_inline_codes": False,
}


def check_format(stored: Mapping[str, Any], newest: int, path: Path) -> None:
    if stored["format"] > newest:
        raise UserError(f"{path} has format {stored['format']}, but this release reads up to {newest}. Upgrade.")


def migrate_config(stored: Content) -> Content:
    """A model's ``config``. That of a custom task is passed on as it is."""
    config: Content = stored | {"format": CONFIG_FORMAT}
    is_text, is_native = config["task"] in _TEXT_TASKS, "pretrained" not in config
    if is_native and (is_text or config["task"] == "speech"):
        config["model"] = _MODEL_SETTINGS | config["model"]
    if is_text:
        config = {"paragraphs": False, **config, "languages": _LANGUAGES | config.get("languages", {})}
    return _NATIVE_TEXT_CONFIG | config if is_text and is_native else config


def migrate_prepared(stored: Content) -> Content:
    """The ``data.json`` of prepared data. Its ``digest`` and ``blocks`` are None where it has no such checksums."""
    info: Content = {"digest": None, "blocks": None, **stored} if stored["format"] == 1 else dict(stored)
    if info["task"] in _TEXT_TASKS:
        info = {**_TEXT_INFO, "languages": [[None, None] for _ in info["corpora"]], **info}
        info["recipe"] = _TEXT_RECIPE | info["recipe"]
        info["statistics"] = {"variants": 0} | info["statistics"]
    if info["task"] == "speech":
        info = migrate_speech_info(info)
    return info | {"format": PREPARED_FORMAT}


def migrate_export(stored: Content, path: Path) -> Content:
    """An export's record, without its format number."""
    check_format(stored, EXPORT_FORMAT, path)
    return {key: value for key, value in stored.items() if key != "format"}


def migrate_best_link(stored: Content, path: Path) -> Content:
    check_format(stored, BEST_LINK_FORMAT, path)
    return stored


def migrate_batch_position(stored: Mapping[str, Any]) -> Content:
    """The state of a `BlockBatchLoader`. Without a ``block``, its epoch was planned whole."""
    return {"block": None, **stored}
