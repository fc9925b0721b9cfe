"""Packages that only an extra installs."""

import functools
import importlib
import importlib.metadata
from typing import Any

from packaging.version import Version

from sockeye_like.core.errors import UserError

#: The minimums of pyproject.toml. pip does not enforce them for a library that was installed without our extra.
OLDEST_VERSIONS = {
    "alembic": "1.13",
    "av": "18.1.1",
    "backports.zstd": "1",
    "bitsandbytes": "0.51",
    "ctranslate2": "4.9.4",
    "mlflow_skinny": "3.19",
    "peft": "0.22",
    "prometheus_client": "0.20",
    "py3langid": "0.4",
    "pyarrow": "16",
    "python_multipart": "0.0.37",
    "safetensors": "0.8",
    "soundfile": "0.12",
    "soxr": "0.5",
    "sqlalchemy": "2",
    "starlette": "1.6",
    "transformers": "5.27",
    "uvicorn": "0.58",
    "wandb": "0.32",
}


def install_command(extra: str) -> str:
    return f"pip install 'sockeye-like[{extra}]'"


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` is the subject of the error message, such as "Speech"."""
    refuse_old_version(module, purpose)
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        cause = "" if is_missing else f"\n{module} is installed, but cannot be imported: {error}"
        raise UserError(f"{purpose} needs the extra {extra}: {install_command(extra)}{cause}") from error


def refuse_old_version(module: str, purpose: str) -> None:
    """An old library may ignore an argument that it does not know, and so go wrong in silence."""
    oldest = OLDEST_VERSIONS.get(module)
    if oldest and (installed := installed_version(module)) and Version(installed).release < Version(oldest).release:
        raise UserError(
            f"{purpose} needs {module} {oldest} or newer, and {installed} is installed. "
            f"Upgrade it: pip install '{module}>={oldest}'"
        )


@functools.cache
def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def import_ctranslate2() -> Any:
    return import_extra("ctranslate2", "export", "CTranslate2")
