"""The export command."""

import dataclasses
import logging
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from sockeye_like.cli import Invocation
from sockeye_like.cli.options import ExportSettings
from sockeye_like.compat.model_config import with_number_type
from sockeye_like.config.options import Change, as_typed, flag, options_of
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import CORPUS_METRICS, LOSS_METRICS
from sockeye_like.core.version import __version__
from sockeye_like.families.family import LoadOptions, ModelFamily, chosen_languages
from sockeye_like.families.table import FAMILIES, family_of
from sockeye_like.families.text.family import TextFamily
from sockeye_like.inference.options import EngineOptions
from sockeye_like.inference.text.loading import read_lexicon
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.nn.number_types import stored_as
from sockeye_like.storage.checksums import CHECKSUMS_NAME, checksums_of_folder
from sockeye_like.storage.hub import asset_files
from sockeye_like.storage.locks import creating_folder
from sockeye_like.storage.model_dir import (
    BEST_NAME,
    CONFIG_NAME,
    DATA_INFO_NAME,
    PRETRAINED,
    PROGRAMS,
    RECORD_NAME,
    SHORTLIST_NAME,
    Export,
    ModelDir,
    config_bytes,
    public_name,
)
from sockeye_like.storage.run_settings import arguments_as_text
from sockeye_like.storage.weights import best_checkpoint, save_tensors
from sockeye_like.tasks.table import TaskSpec, task_of
from sockeye_like.training.checkpoint.history import read_metrics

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
    if settings.format == "peft" and (
        source.export or source.is_published or not source.is_pretrained or task_of(source).command != "translate"
    ):
        raise UserError(
            "--format peft takes the folder of a run that has tuned a pretrained text model with --lora-rank."
        )
    if source.exported_for and (source.exported_for != "peft" or is_native):
        raise UserError(f"{settings.model} is an export for another program. Give the model that it was made from.")
    task, earlier = task_of(source), source.export
    source.check_checkpoint(settings.checkpoint)
    if is_native and source.is_published:
        raise UserError(f"{settings.model} was not trained here. Use it as it is, or choose another --format.")
    if (modification := source.needed_modification) and not is_native:
        raise UserError(
            f"{settings.model} was trained with modify_model={modification.function}, whose changes "
            f"{PROGRAMS[settings.format]} cannot express. Use --format native, and give load the function."
        )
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
    if is_native and languages and not modification:
        # The model was only copied, so loading it is the first check of these languages.
        task.load(EngineOptions(models=(str(folder),)), torch.device("cpu"))
    _write_all(folder, {CARD_NAME: model_card(source, settings, task, usage).encode()})
    return usage


def _files_for_decoding(source: ModelDir, settings: ExportSettings, task: TaskSpec) -> dict[str, bytes]:
    """Every file that decoding needs, except the weights."""
    if source.is_published:
        paths = [*asset_files(source.published_folder), *asset_files(source.tokenizer_folder)]
        return {path.name: path.read_bytes() for path in paths}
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


CARD_NAME = "README.md"
_ON_THE_CARD = (*LOSS_METRICS, *(name for name, spec in CORPUS_METRICS.items() if spec.at_checkpoints != "recorded"))
_PATHS = ("FILE", "DIR", "FILE|DIR", "PATH")


def model_card(source: ModelDir, settings: ExportSettings, task: TaskSpec, usage: Sequence[str]) -> str:
    is_speech, folder = task.command == "transcribe", Path(settings.model)
    title = f"# A {'speech recognition' if is_speech else 'text'} model for {PROGRAMS[settings.format]}"
    facts = [f"Number type: {settings.dtype}", f"Exported by: sockeye_like {__version__}"]
    facts += ["Shortlist: included"] if settings.restrict_lexicon else []
    if source.is_published:
        sections = {"Model": [f"Published as: {public_name(settings.model)}", *facts]}
    else:
        config = source.config
        with source.using_config():
            sections = {
                "Model": [*_origin(config), *facts],
                "Data": _data(folder, config),
                "Scores on the validation data": list(_scores(folder, settings.checkpoint, source.is_sockeyes)),
                "Training flags that differ from the defaults": list(_flags(folder, task)),
            }
    lacks_languages = not (is_speech or source.is_published or _languages(source.config).get("source_lang"))
    sections["Use"] = [
        f"sockeye-like {task.command} -m FOLDER {'recording.wav' if is_speech else '-i input.txt'}",
        f"sockeye-like serve -m FOLDER{' --source-lang CODE --target-lang CODE' * lacks_languages}",
        f'sockeye_like.load("FOLDER").{task.command}(["{"recording.wav" if is_speech else "A line of text."}"])',
    ]
    if modification := source.needed_modification:
        name = modification.function
        sections["Use"] = [f'sockeye_like.load("FOLDER", modify_model={name})', f"The function {name} is not included."]
    if settings.format != "native":
        sections[f"Use in {PROGRAMS[settings.format]}"] = ["Load this folder. Its tokenizer is in it.", *usage]
    # In an indented block, a prompt or a name stays text whatever it holds.
    blocks = {name: "\n".join(lines or ["Not recorded."]).splitlines() for name, lines in sections.items()}
    return "\n".join([title, *(f"\n## {name}\n\n    " + "\n    ".join(lines) for name, lines in blocks.items()), ""])


def _languages(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("languages") or config


def _origin(config: Mapping[str, Any]) -> Iterator[str]:
    yield f"Task: {config['task']}"
    for side in ("source", "target"):
        if codes := _languages(config).get(f"{side}_lang"):
            named = [codes] if isinstance(codes, str) else dict.fromkeys(filter(None, codes))
            yield f"{side.title()} language: {', '.join(named)}"
    if PRETRAINED in config:
        yield f"Fine-tuned from: {public_name(config[PRETRAINED]['name'])}, whose license applies"
    elif "raw_text" in config:
        yield f"Input: {'raw text' if config['raw_text'] else 'text that is tokenized as the training data was'}"


def _data(folder: Path, config: Mapping[str, Any]) -> list[str]:
    if "training_pairs" in config:
        return [f"Training data: {config['training_pairs']:,} pairs"]
    return (folder / DATA_INFO_NAME).read_text("utf-8").splitlines() if (folder / DATA_INFO_NAME).is_file() else []


def _scores(folder: Path, checkpoint: int | None, is_sockeyes: bool) -> Iterator[str]:
    rows = read_metrics(folder) if (folder / "metrics").is_file() else []
    number = best_checkpoint(folder) if checkpoint is None else checkpoint
    if rows and number is None:
        yield "These weights are an average, or were changed after training. These are the last checkpoint's scores."
        number = len(rows)
    if number and number <= len(rows):
        scales = ", on Sockeye's scales" if is_sockeyes else ""
        yield f"Checkpoint {number} of {len(rows)}, before the export{scales}"
        for key, value in sorted(rows[number - 1].items()):
            if key.endswith("-val") and key[:-4] in _ON_THE_CARD and value is not None:
                yield f"{key[:-4]}: {value:.2f}"


def _flags(folder: Path, task: TaskSpec) -> Iterator[str]:
    stored = arguments_as_text(folder)
    for name, declared in options_of(task.settings).items():
        if name in stored and declared.change is not Change.PER_WORKER and declared.kind.metavar not in _PATHS:
            try:
                value = declared.kind.parse(stored[name])
            except ValueError:
                continue
            if value != declared.default and stored[name] not in ("null", ["null", "null"]):
                values = value if declared.kind.nargs == "+" else [value]
                yield shlex.join([flag(name), *map(as_typed, values)])
