"""The format of a prepared corpus: flat arrays, the codec's files, and ``data.json``, which is written last."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sockeye_like.data.codec import Codec
from sockeye_like.data.corpus import Integers, ParallelCorpus, Sequences
from sockeye_like.data.statistics import Statistics
from sockeye_like.errors import UserError
from sockeye_like.files import write_file

FORMAT = 1
MANIFEST_NAME = "data.json"
SIDES = ("source", "target")
START_TYPE, LENGTH_TYPE = "<i8", "<i4"

_AGAIN = "python -m sockeye_like.prepare_data --source SOURCE --target TARGET --shared-vocab --output {}"


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def is_sockeyes(folder: Path) -> bool:
    return (folder / "data.version").exists() or (folder / "shard.00000").exists()


@dataclass(frozen=True)
class Manifest:
    #: The fingerprint of the text
    text: str
    #: The settings that shaped the result; files appear as their digests
    recipe: dict[str, Any]
    #: The digest of each file of the codec
    codec_files: dict[str, str]
    id_types: list[str]
    factors: list[int]
    statistics: Statistics

    @property
    def raw_text(self) -> bool:
        return bool(self.recipe["subword"] or self.recipe["subword_model"])

    def write(self, folder: Path) -> None:
        content = {"format": FORMAT, **dataclasses.asdict(self)}
        write_file(folder / MANIFEST_NAME, json.dumps(content, indent=1).encode())

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        if not folder.is_dir():
            raise UserError(f"--prepared-data: there is no folder {folder}.")
        if is_sockeyes(folder):
            raise UserError(
                f"{folder} was prepared by Sockeye, whose format is another. Prepare the text again, with the flags "
                f"that you used there:\n  {_AGAIN.format('NEW_FOLDER')}"
            )
        if not (folder / MANIFEST_NAME).exists():
            raise _unusable(folder, f"it has no {MANIFEST_NAME}, so it is no prepared corpus or was left unfinished")
        try:
            content = json.loads((folder / MANIFEST_NAME).read_bytes())
            if (version := content.pop("format")) > FORMAT:
                raise UserError(f"{folder} has format {version}, but this release reads up to {FORMAT}. Upgrade.")
            return cls(**content | {"statistics": Statistics(**content["statistics"])})
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise _unusable(folder, f"{MANIFEST_NAME} is damaged") from error


@dataclass(frozen=True)
class PreparedCorpus:
    manifest: Manifest
    codec: Codec
    corpus: ParallelCorpus

    @classmethod
    def open(cls, folder: Path) -> "PreparedCorpus":
        manifest = Manifest.read(folder)
        for name, digest in manifest.codec_files.items():
            if not (folder / name).exists() or digest_of((folder / name).read_bytes()) != digest:
                raise _unusable(folder, f"{name} is missing or has changed")
        pairs, tokens = manifest.statistics.kept, manifest.statistics.tokens
        source, target = (
            Sequences(
                _mapped(folder / f"{name}.ids", manifest.id_types[side], (tokens[side], manifest.factors[side])),
                _mapped(folder / f"{name}.starts", START_TYPE, (pairs,)),
                _mapped(folder / f"{name}.lengths", LENGTH_TYPE, (pairs,)),
            )
            for side, name in enumerate(SIDES)
        )
        return cls(manifest, Codec.read(folder, manifest.raw_text), ParallelCorpus(source, target))


def _mapped(path: Path, dtype: str, shape: tuple[int, ...]) -> Integers:
    if not path.exists() or path.stat().st_size != np.dtype(dtype).itemsize * np.prod(shape):
        raise _unusable(path.parent, f"{path.name} is missing or has the wrong size")
    return np.asarray(np.memmap(path, dtype, "r", shape=shape))


def _unusable(folder: Path, reason: str) -> UserError:
    return UserError(f"Cannot train on {folder}: {reason}. Prepare it again:\n  {_AGAIN.format(folder)}")
