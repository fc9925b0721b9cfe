"""The quantize command."""

import logging
import os
from pathlib import Path

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import QuantizeSettings
from sockeye_like.compat.model_config import is_sockeyes, with_number_type
from sockeye_like.core.errors import UserError
from sockeye_like.nn.number_types import stored_as, type_of_weights
from sockeye_like.storage.files import copy_file, is_copy, write_file
from sockeye_like.storage.model_dir import BASE_NAME, BEST_NAME, CONFIG_NAME, ModelDir
from sockeye_like.storage.weights import followed, load_weights, save_tensors

logger = logging.getLogger(__name__)


def run(settings: QuantizeSettings, _: Invocation) -> None:
    folder = Path(settings.model)
    if (source := ModelDir.open(folder)).export:
        raise UserError(f"{folder} is an export. Export it again with --dtype {settings.dtype}.")
    if source.is_published:
        raise UserError(f"{folder} is not a model folder that train has written. Export it with --dtype.")
    if (folder / BASE_NAME).exists():
        raise UserError(f"{folder} holds LoRA adapters. export --format native --dtype merges and converts them.")
    best, config = folder / BEST_NAME, folder / CONFIG_NAME
    weights, content = load_weights(best), config.read_bytes()
    old_type = type_of_weights(weights)
    if old_type == settings.dtype:
        logger.info("%s is in %s already.", best, old_type)
        return
    weights = stored_as(weights, settings.dtype)
    backups = {path: Path(f"{path}.{old_type}") for path in ([best, config] if is_sockeyes(content) else [best])}
    new_config = with_number_type(content, settings.dtype) if is_sockeyes(content) else None
    for path, backup in list(backups.items()):
        # An earlier try that was killed may have made this backup, and then changed the config.
        if backup.is_file() and (is_copy(backup, followed(path)) or (path == config and content == new_config)):
            del backups[path]
        elif os.path.lexists(backup):
            raise UserError(f"{backup} is an earlier backup, which would be lost. Move it away.")
    try:
        for path, backup in backups.items():
            copy_file(followed(path), backup)
        if new_config:
            write_file(config, new_config)
        save_tensors(weights, best)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from error
    logger.info("%s is now in %s. %s.%s has the old weights.", best, settings.dtype, BEST_NAME, old_type)
