"""The table from a model's type to its family. A new family is one class and one row here."""

from __future__ import annotations

import pkgutil
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from sockeye_like.core.errors import UserError
from sockeye_like.storage.hub import require_extra
from sockeye_like.storage.model_dir import ModelDir

if TYPE_CHECKING:
    from sockeye_like.families.family import ModelFamily
    from sockeye_like.families.speech.family import SpeechFamily
    from sockeye_like.families.text.family import TextFamily


class Row(NamedTuple):
    modality: Literal["text", "speech"]
    #: As ``module:Class``. It is imported on first use, since torch and transformers take seconds.
    family: str
    needs_transformers: bool = False


_TRANSFORMER = Row("text", "sockeye_like.families.transformer.family:Transformer")
_ASR = Row("speech", "sockeye_like.families.asr.family:Asr")
_WAV2VEC2 = Row("speech", "sockeye_like.families.wav2vec2.family:Wav2Vec2", True)
#: By `ModelDir.model_type`: the task of a native model, or the ``model_type`` of a pretrained one
FAMILIES: dict[str, Row] = {
    "translation": _TRANSFORMER,
    "lm": _TRANSFORMER,
    "speech": _ASR,
    "whisper": Row("speech", "sockeye_like.families.whisper.family:Whisper", True),
    **dict.fromkeys(("wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech"), _WAV2VEC2),
}
_ANY_OTHER_PRETRAINED = Row("text", "sockeye_like.families.hf_text.family:HfText", True)


def row_of(source: ModelDir) -> Row:
    if source.is_pretrained or source.model_type in FAMILIES:
        return FAMILIES.get(source.model_type, _ANY_OTHER_PRETRAINED)
    raise UserError(
        f"{source.name} holds a {source.model_type} model. Use it with load, or upgrade if a later release wrote it."
    )


def family_of(source: ModelDir) -> type[ModelFamily]:
    if (row := row_of(source)).needs_transformers:
        require_extra(f"The pretrained model {source.name}")
    return cast("type[ModelFamily]", pkgutil.resolve_name(row.family))


def text_family(source: ModelDir | None) -> type[TextFamily]:
    """Without a `source`, the family of models that are trained from scratch."""
    if source and row_of(source).modality != "text":
        raise UserError(
            f"{source.name} holds a speech model. Use it with transcribe, or tune it with --config speech/finetune."
        )
    return cast("type[TextFamily]", family_of(source) if source else pkgutil.resolve_name(_TRANSFORMER.family))


def speech_family(source: ModelDir | None) -> type[SpeechFamily]:
    """Without a `source`, the family of models that are trained from scratch."""
    if source and row_of(source).modality != "speech":
        if not source.is_published:
            raise UserError(f"{source.name} holds a {source.config['task']} model. Use it with translate.")
        known = ", ".join(name for name, row in FAMILIES.items() if row.modality == "speech" and name != "speech")
        raise UserError(
            f"{source.name} is a {source.model_type} model, which does not recognize speech here. These do: {known}."
        )
    return cast("type[SpeechFamily]", family_of(source) if source else pkgutil.resolve_name(_ASR.family))
