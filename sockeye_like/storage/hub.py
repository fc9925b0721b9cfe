"""Finding a pretrained model's files, on the disk or on the Hugging Face Hub, and naming what stands in the way."""

import contextlib
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import install_command, refuse_old_version

_LIBRARIES = ("transformers", "peft", "safetensors")
_SMALL_FILES = ("*.json", "*.model", "*.spm", "*.txt", "*.jinja", "*.tiktoken")
_ASSET_NAME = re.compile(r"config|token|vocab|merges|normalizer|template|\.(model|spm)$")
#: The first kind that a model has is taken. transformers reads the second with torch's weights-only loader.
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
#: Other programs' folders, and copies of the weights in another number type. Shards may be model.safetensors-*.
_NEVER_READ = ["*/*", "model.[!s]*.safetensors", "pytorch_model.*.bin"]


def require_extra(needed_by: str) -> None:
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise UserError(f"{needed_by} needs {', '.join(missing)}. Add them: {install_command('pretrained')}")
    for name in _LIBRARIES:
        refuse_old_version(name, needed_by)


def download_small_files(name: str, revision: str | None = None) -> Path:
    """Returns the folder in the hub's cache, which is named by the commit."""
    require_extra(f"There is no folder {name}. To look for it on the Hugging Face Hub, this program")
    return _download(name, revision, _SMALL_FILES)


def asset_files(folder: Path) -> list[Path]:
    """A published model's configuration and tokenizer, without whatever else a user keeps in the folder."""
    paths = {path for pattern in _SMALL_FILES for path in folder.glob(pattern)}
    return sorted(
        path for path in paths if path.is_file() and _ASSET_NAME.search(path.name) and path.name != ADAPTER_CONFIG
    )


def is_adapter(folder: Path) -> bool:
    """Whether it holds a peft adapter, and no whole model beside it."""
    return (folder / ADAPTER_CONFIG).is_file() and not any(
        path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)
    )


def fetch_weights(name: str, folder: Path, revision: str | None) -> list[Path]:
    """The weight files, downloaded if there is a `revision`. The hub's locks let one worker download for all."""
    patterns = _ADAPTER_FILES if is_adapter(folder) else _WEIGHT_FILES
    for pattern in patterns:
        if revision:
            _download(name, revision, [pattern])
        if paths := sorted(folder.glob(pattern)):
            return paths
    raise UserError(f"{name} has no weights for PyTorch, or they could not be downloaded: no {patterns[0]}.")


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import errors, logging, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    verbosity = logging.get_verbosity()
    try:
        # It would warn of each kind of weights that a model lacks.
        logging.set_verbosity_error()
        # Only weights take long enough for a progress bar.
        with contextlib.nullcontext() if revision and sys.stderr.isatty() else disable_progress_bars():
            return Path(
                snapshot_download(name, revision=revision, allow_patterns=[*patterns], ignore_patterns=_NEVER_READ)
            )
    except errors.GatedRepoError as error:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, then log in with 'hf auth login' or "
            "set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"{name} is neither a folder nor a model on the Hugging Face Hub. Check its spelling, or for a private "
            "model log in with 'hf auth login'."
        ) from error
    except (OSError, errors.HTTPError) as error:  # type: ignore[attr-defined]
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if not status and isinstance(error, OSError) and error.errno:
            raise UserError(f"Cannot store {name} in the hub's cache: {error.strerror}. HF_HOME moves it.") from error
        cause = f"refuses it (HTTP {status})" if status else "cannot be reached"
        raise UserError(
            f"There is no folder {name}, the Hugging Face Hub {cause}, and its cache lacks that model. Check the name "
            f"and the network, or run 'hf download {name} --local-dir DIR' elsewhere and give that folder."
        ) from error
    finally:
        logging.set_verbosity(verbosity)
