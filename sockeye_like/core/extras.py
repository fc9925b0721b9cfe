"""Packages that only an extra installs."""

import importlib
from typing import Any

from sockeye_like.core.errors import UserError


def install_command(extra: str) -> str:
    return f"pip install 'sockeye-like[{extra}]'"


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """`purpose` begins the error's sentence."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        is_missing = isinstance(error, ModuleNotFoundError)
        cause = "" if is_missing else f"\n{module} is installed, but cannot be imported: {error}"
        raise UserError(f"{purpose} needs the extra {extra}: {install_command(extra)}{cause}") from error
