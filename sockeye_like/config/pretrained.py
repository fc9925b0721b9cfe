"""Telling the name of a transformers model from a folder of ours, and the settings that word its input."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sockeye_like.config import kinds
from sockeye_like.config.export_file import CTRANSLATE2_WEIGHTS
from sockeye_like.config.model_file import CONFIG_NAME, PRETRAINED, reading_config
from sockeye_like.config.options import Options, option
from sockeye_like.core.errors import UserError

SOURCE_PLACE = "{source}"
#: The ``model_type`` of Whisper and of the wav2vec2 family
SPEECH_TYPES = ("whisper", "wav2vec2", "wav2vec2-conformer", "hubert", "wavlm", "data2vec-audio", "unispeech")
T5_TYPES = ("t5", "mt5", "umt5")

#: The source language and the target language. Either may be unknown.
Direction = tuple[str | None, str | None]

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_LANGUAGES = kinds.several(kinds.NAME)


def is_transformers_model(name: str) -> bool:
    """A folder that transformers has saved, or a name on the Hugging Face Hub. A local path wins over a name."""
    path = Path(name)
    if not path.exists():
        return bool(_HUB_NAME.fullmatch(name))
    if (path / CONFIG_NAME).exists() or (path / CTRANSLATE2_WEIGHTS).exists():
        return False
    return any((path / file).is_file() for file in ("config.json", "adapter_config.json"))


def is_pretrained(name: str) -> bool:
    """Such a model, or a folder of ours that was tuned from one."""
    if is_transformers_model(name):
        return True
    with reading_config(Path(name)) as (content, _):
        return PRETRAINED in content


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(Options):
    """Languages and prompt."""

    source_lang: tuple[str, ...] = option(
        (), _LANGUAGES, "The source language, such as en or the model's own code. In training, one or one a corpus."
    )
    target_lang: tuple[str, ...] = option((), _LANGUAGES, "The target language, likewise.")
    prompt: str | None = option(
        None,
        kinds.TEXT,
        "A pretrained model's input: a template with {source}, and perhaps {source_lang}, {target_lang} and \\n.",
    )
    chat_template: bool = option(True, kinds.SWITCH, "Put the prompt into the model's chat template, if it has one.")

    @property
    def directions(self) -> list[Direction]:
        """One for each corpus, or one for all."""
        count = max(1, len(self.source_lang), len(self.target_lang))
        sides = [own if len(own) == count else (own or (None,)) * count for own in (self.source_lang, self.target_lang)]
        return list(zip(*sides, strict=True))

    def refuse_prompt(self) -> None:
        """For a model of our own."""
        if flags := self.changed("prompt", "chat_template"):
            raise UserError(f"{' and '.join(flags)}: only for pretrained models from transformers.")

    def decoding_errors(self) -> Iterator[str]:
        if len(self.directions) > 1:
            yield "--source-lang and --target-lang take one language each here."

    def own_errors(self) -> Iterator[str]:
        if self.prompt is not None and self.prompt.count(SOURCE_PLACE) != 1:
            yield f"--prompt must hold {SOURCE_PLACE} once, such as 'English: {SOURCE_PLACE}\\nGerman:'."
        if len({len(self.source_lang), len(self.target_lang)} - {0, 1}) > 1:
            yield "--source-lang and --target-lang need as many languages, or only one."
