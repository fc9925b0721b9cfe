"""The export command."""

import dataclasses
import logging
import re
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from sockeye_like.cli.command import Invocation
from sockeye_like.cli.model_card import CARD_NAME, model_card, public_name
from sockeye_like.cli.options import ExportSettings
from sockeye_like.compat.model_config import with_number_type
from sockeye_like.core.errors import UserError
from sockeye_like.families.family import LoadOptions, ModelFamily, chosen_languages
from sockeye_like.families.table import FAMILIES, family_of
from sockeye_like.families.text.family import TextFamily
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.loading import read_lexicon
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.nn.number_types import stored_as
from sockeye_like.storage.checksums import CHECKSUMS_NAME, checksums_of_folder
from sockeye_like.storage.hub import describing_files
from sockeye_like.storage.locks import creating_folder
from sockeye_like.storage.model_dir import (
    BEST_NAME,
    CONFIG_NAME,
    PRETRAINED,
    PROGRAMS,
    RECORD_NAME,
    SHORTLIST_NAME,
    Export,
    ModelDir,
    config_bytes,
)
from sockeye_like.storage.tensor_files import save_tensors
from sockeye_like.tasks.table import TaskSpec, task_of

logger = logging.getLogger(__name__)


def run(settings: ExportSettings, _: Invocation) -> None:
    output = Path(settings.output).resolve()
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise UserError(f"--output {settings.output} is not empty. Delete it, or choose another.")
    try:
        with creating_folder(output) as folder:
            usage = _write_export(settings, folder)
    except OSError as error:
        raise UserError(f"--output: cannot write {settings.output}: {error.strerror}.") from error
    logger.info("Wrote a %s model in %s to %s.", PROGRAMS[settings.format], settings.dtype, settings.output)
    for line in usage:
        logger.info("%s", line)


def _write_export(settings: ExportSettings, folder: Path) -> list[str]:
    """Fill `folder`. Returns the lines of advice for a user of the other program."""
    source, is_native = ModelDir.open(settings.model), settings.format == "native"
    if source.exported_for:
        raise UserError(f"{settings.model} is an export for another program. Give the model that it was made from.")
    task, earlier = task_of(source), source.export
    source.check_checkpoint(settings.checkpoint)
    if is_native and source.is_published:
        raise UserError(f"{settings.model} was not trained here. Use it as it is, or choose another --format.")
    if earlier and earlier.has_shortlist and settings.format != "transformers" and not settings.restrict_lexicon:
        settings = dataclasses.replace(settings, restrict_lexicon=str(earlier.folder / SHORTLIST_NAME))
    languages = (earlier.languages if earlier else {}) | chosen_languages(settings.languages)
    export = Export(folder, settings.format, settings.dtype, languages, bool(settings.restrict_lexicon))
    _write_all(folder, {RECORD_NAME: export.to_json()})
    _write_all(export.model_folder, _files_for_decoding(source, settings, task))
    usage: list[str] = []
    if not is_native or settings.restrict_lexicon:
        if not (source.is_pretrained or source.model_type in FAMILIES):
            raise UserError(f"{settings.model} is of a kind that only --format native can export.")
        model = family_of(source)(source, LoadOptions(settings.languages, settings.checkpoint))
        if settings.restrict_lexicon:
            _write_shortlist(settings, model, folder)
        usage = [] if is_native else model.export(settings.format, folder, settings.dtype)
    # safetensors writes files that only their owner can read.
    for path in filter(Path.is_file, folder.rglob("*")):
        shutil.copymode(folder / RECORD_NAME, path)
    _write_all(folder, {CHECKSUMS_NAME: checksums_of_folder(folder)})
    if is_native:
        weights = load_whole_weights(source.params_path(settings.checkpoint))
        save_tensors(stored_as(weights, settings.dtype), folder / BEST_NAME)
    if is_native and languages:
        # The model was only copied, so loading it is the first check of these languages.
        task.load(EngineOptions(models=(str(folder),)), torch.device("cpu"))
    _write_all(folder, {CARD_NAME: model_card(source, settings, task, usage).encode()})
    return usage


def _files_for_decoding(source: ModelDir, settings: ExportSettings, task: TaskSpec) -> dict[str, bytes]:
    """Every file that decoding needs, except the weights."""
    if source.is_published:
        return {path.name: path.read_bytes() for path in describing_files(source.folder)}
    folder, wanted = source.folder, re.compile(f"{CONFIG_NAME}|version|{task.model_files}")
    entries = [entry for entry in folder.iterdir() if wanted.fullmatch(entry.name)]
    paths = [path for entry in entries for path in (entry, *entry.rglob("*")) if path.is_file()]
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    if source.is_sockeyes and settings.format == "native":
        files[CONFIG_NAME] = with_number_type(files[CONFIG_NAME], settings.dtype)
    elif source.is_pretrained:
        origin = {**source.config[PRETRAINED], "name": public_name(source.origin["name"])}
        files[CONFIG_NAME] = config_bytes(source.config["task"], {**source.config, PRETRAINED: origin})
    return files


def _write_shortlist(settings: ExportSettings, model: ModelFamily, folder: Path) -> None:
    if not (isinstance(model, TextFamily) and model.has_encoder):
        raise UserError("Only a text model with an encoder is exported with a shortlist.")
    lexicon = read_lexicon(str(settings.restrict_lexicon), model, settings.restrict_lexicon_topk)
    if lexicon.is_blocklist:
        raise UserError(
            "A blocklist cannot be exported. Give it to translate, or to CTranslate2 as suppress_sequences."
        )
    lexicon.write(str(folder / SHORTLIST_NAME))
    if settings.format == "ctranslate2":
        lexicon.write_vocabulary_map(folder)
        logger.info("To use the shortlist, give translate_batch use_vmap=True.")


def _write_all(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
