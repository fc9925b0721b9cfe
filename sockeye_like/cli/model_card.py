"""An export's README: what the model is, its data, scores and settings, and how to use it. It names no path."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sockeye_like.cli.options import ExportSettings
from sockeye_like.config.options import Change, as_typed, flag, options_of
from sockeye_like.core.metric_names import HIGHER_IS_BETTER, LENGTH_METRIC
from sockeye_like.core.version import __version__
from sockeye_like.storage.model_dir import DATA_INFO_NAME, PRETRAINED, PROGRAMS, ModelDir
from sockeye_like.storage.run_settings import arguments_as_text
from sockeye_like.storage.weights import best_checkpoint
from sockeye_like.tasks.table import TaskSpec
from sockeye_like.training.checkpoint.history import read_metrics

CARD_NAME = "README.md"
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
    sections["Use"] = [
        f"sockeye-like {task.command} -m FOLDER {'recording.wav' if is_speech else '-i input.txt --batch-size 32'}",
        "sockeye-like serve -m FOLDER",
        f'sockeye_like.load("FOLDER").{task.command}(["{"recording.wav" if is_speech else "A line of text."}"])',
    ]
    if settings.format != "native":
        sections[f"Use in {PROGRAMS[settings.format]}"] = ["Load this folder. Its tokenizer is in it.", *usage]
    # In an indented block, a prompt or a name stays text whatever it holds.
    blocks = {name: "\n".join(lines or ["Not recorded."]).splitlines() for name, lines in sections.items()}
    return "\n".join([title, *(f"\n## {name}\n\n    " + "\n    ".join(lines) for name, lines in blocks.items()), ""])


def public_name(name: str) -> str:
    """A name on the hub stays as it is. A local path is cut to its last part."""
    is_local = Path(name).exists() or name.startswith((".", "/")) or name.count("/") > 1
    return Path(name).resolve().name if is_local else name


def _origin(config: Mapping[str, Any]) -> Iterator[str]:
    yield f"Task: {config['task']}"
    languages = config.get("languages") or config
    for side in ("source", "target"):
        if codes := languages.get(f"{side}_lang"):
            yield f"{side.title()} language: {codes if isinstance(codes, str) else ', '.join(dict.fromkeys(codes))}"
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
            if key.endswith("-val") and key[:-4] in HIGHER_IS_BETTER.keys() - {LENGTH_METRIC} and value is not None:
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
