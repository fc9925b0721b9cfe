"""The ready argument files, by name. In a checkout their folder is a link to ``arguments/``; a build copies it."""

from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "presets"


def presets() -> dict[str, Path]:
    return {f"{path.parent.name}/{path.stem}": path for path in sorted(_FOLDER.glob("*/*.yaml"))}
