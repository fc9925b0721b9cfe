"""A pretrained text model, as published or as a folder of ours that was tuned from one.

That folder needs no hub: ``pretrained/`` has the configuration and the tokenizer, and ``params.*`` the weights under
transformers' names.
"""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sockeye_like.config.options import plain_values
from sockeye_like.config.reading import settings_from
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, describe_directions, is_same_language
from sockeye_like.families.family import pretrained_files
from sockeye_like.families.hf.assets import HfAssets
from sockeye_like.families.hf.quirks import Quirks, quirks_of
from sockeye_like.families.hf_text.model import in_their_layout
from sockeye_like.families.text.family import TextConfig, TextTraits
from sockeye_like.families.text.model import PlainShape
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.storage.model_dir import (
    CONFIG_NAME,
    PRETRAINED,
    Export,
    ModelDir,
)
from sockeye_like.tokenizers.hf import HfTokenizers, Prompt
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.tokenizer import Frame
from sockeye_like.tokenizers.vocabulary import read_tokens, vocabulary_name

logger = logging.getLogger(__name__)

#: Longer lines are translated in pieces, unless the model was tuned on such.
_USUAL_LENGTH = 512
#: For a model whose positions are relative
_MOST_POSITIONS = 4096
#: Nothing is known of an untouched model's lengths, so its output may be four times as long as its input.
_ANY_LENGTH_RATIO = (1.0, 1.5)


@dataclass(frozen=True)
class TrainingInfo:
    """What a run has added to a published model."""

    languages: LanguageOptions
    #: The limits of the training data. A language model's source has 0.
    max_lengths: tuple[int, int]
    length_ratio: tuple[float, float]
    has_paragraphs: bool


@dataclass(frozen=True)
class Pretrained:
    """Everything but the weights, which `network` reads."""

    source: ModelDir
    description: HfAssets
    text: HfTokenizers
    #: Of the stored source embeddings
    rows: int
    tuning: TrainingInfo | None = None

    @classmethod
    def read(cls, source: ModelDir) -> "Pretrained":
        description = HfAssets.read(source)
        if source.is_published:
            return cls(source, description, _text_of(description), description.config.vocab_size)
        content, folder = source.config, source.folder
        with source.using_config():
            added, ratio = content[PRETRAINED], content["length_ratio"]
            source_length, target_length = map(int, content["max_seq_len"])
            text = dataclasses.replace(
                _text_of(description),
                tokens=[read_tokens(folder / vocabulary_name(side)) for side in ("src", "trg")],
                prompt=added["prompt"] and Prompt(**added["prompt"]),
                new_languages=list(added["new_languages"]),
                is_extended=bool(added["is_extended"]),
            )
            tuning = TrainingInfo(
                settings_from(LanguageOptions, content["languages"], str(folder / CONFIG_NAME)),
                (source_length, target_length),
                (float(ratio["mean"]), float(ratio["std"])),
                bool(content.get("paragraphs")),
            )
        return cls(source, description, text, len(text.tokens[0]), tuning)

    @property
    def quirks(self) -> Quirks:
        return quirks_of(self.description.config)

    def files(
        self, origin: Mapping[str, Any], tuning: TrainingInfo, published: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """For a model folder, beside the vocabularies."""
        text = self.text
        added = {
            "prompt": text.prompt and dataclasses.asdict(text.prompt),
            "new_languages": list(text.new_languages),
            "is_extended": text.is_extended,
        }
        content = {
            "languages": plain_values(tuning.languages),
            "max_seq_len": list(tuning.max_lengths),
            "length_ratio": dict(zip(("mean", "std"), tuning.length_ratio, strict=True)),
            "paragraphs": tuning.has_paragraphs,
        }
        return pretrained_files("translation" if text.prompt else "lm", {**origin, **added}, content, published)

    def network(self, dtype: torch.dtype = torch.float32, checkpoint: int | None = None) -> Any:
        """On the CPU, in evaluation mode, with any adapters merged."""
        if self.source.exported_for == "transformers" or (self.source.is_published and not self.source.export):
            return self.description.load_network(self.source, dtype, self.rows)
        path = self.source.params_path(checkpoint)
        return self.description.network_with(in_their_layout(load_whole_weights(path)), self.rows, dtype, path)

    def as_published(self) -> "Pretrained":
        """Of a tuned model: its description as it was published. The weights are not at hand."""
        text = _text_of(self.description)
        return dataclasses.replace(self, text=text, tuning=None, rows=len(text.tokens[0]))

    def with_prompt(self, options: LanguageOptions, translates: bool) -> "Pretrained":
        """With the prompt that `options` ask for. A tuned model keeps its own unless they give another."""
        config, prompt = self.description.config, self.text.prompt
        if config.is_encoder_decoder and not translates:
            raise UserError(f"{self.source.name} has an encoder, so it is no language model. Leave out --task lm.")
        if self.tuning:
            own = self.tuning.languages
            chat = options.chat_template if options.given("chat_template") else own.chat_template
            options = dataclasses.replace(options, prompt=options.prompt or own.prompt, chat_template=chat)
            if (options.prompt, options.chat_template) != (own.prompt, own.chat_template):
                prompt = None
        if translates and not prompt:
            prompt = Prompt.choose(
                options, self.description.tokenizer, self.quirks.prompt if config.is_encoder_decoder else None
            )
        return dataclasses.replace(self, text=dataclasses.replace(self.text, prompt=prompt if translates else None))

    def for_corpus(self, languages: LanguageOptions, task: str, extend: bool) -> "Pretrained":
        """With the prompt and the language tokens of a corpus. A language that it lacks is refused here."""
        if self.tuning is None and Export.find(self.source.folder):
            message = "%s is an export, so it counts as a published model: its --prompt and added languages are lost."
            logger.warning(f"{message} To keep them, give the model that it was made from.", self.source.origin["name"])
        prompted = self.with_prompt(languages, translates=task != "lm")
        text = prompted.text.extended(languages.directions) if extend else prompted.text
        for direction in languages.directions:
            text.frame(direction)
        return dataclasses.replace(prompted, text=text)

    def direction(self, options: LanguageOptions) -> Direction:
        """For decoding: the languages that are given, and for the rest those that the model was tuned on."""
        ((source, target),) = options.directions
        known = dict.fromkeys(self.tuning.languages.directions if self.tuning else [(None, None)])
        fitting = [one for one in known if all(map(_fits, (source, target), one))] or list(known)
        choices = list(dict.fromkeys((source or one[0], target or one[1]) for one in fitting))
        if len(choices) > 1:
            listed = describe_directions(known)
            raise UserError(f"This model was tuned on {listed}. Choose with --source-lang and --target-lang.")
        return choices[0]

    def config(
        self, frames: Sequence[Frame], tuning: TrainingInfo | None, direction: Direction = (None, None)
    ) -> TextConfig:
        source, target = (max(one.lengths[side] for one in frames) for side in (0, 1))
        positions = self.description.positions or _MOST_POSITIONS
        trained = tuning.max_lengths if tuning else (1, 1)
        if not self.text.prompt:
            capacity = 0, positions - target
        elif self.description.config.is_encoder_decoder:
            capacity = positions - source, positions - target
        else:
            # Both sides share the positions.
            room = positions - source - target
            share = room * (trained[0] or trained[1]) // ((trained[0] or trained[1]) + trained[1])
            capacity = share, room - share
        if min(capacity[not self.text.prompt :]) < 1:
            raise UserError(f"The prompt leaves no room in this model's {positions} positions. Shorten it.")
        first, second = (min(most, max(own, _USUAL_LENGTH)) for most, own in zip(capacity, trained, strict=True))
        ratio = tuning.length_ratio if tuning and trained[0] else _ANY_LENGTH_RATIO
        # A published model may as well summarize or answer, unless it is given a target language.
        traits = TextTraits(direction, False, bool(direction[1]) or self.quirks.always_translates)
        if tuning and trained[0]:
            traits = TextTraits.of_trained(tuning.languages.directions, tuning.has_paragraphs, ratio[0])
            traits = traits._replace(direction=direction if any(direction) else traits.direction)
        return TextConfig(PlainShape((first, second), capacity), ratio, traits)

    def warnings(self, direction: Direction) -> list[str]:
        """Of a model whose languages are not tokens, a wrong one shows only in its output."""
        config, tokenizer = self.description.config, self.description.tokenizer
        tasks = [
            name.split("_")[1::2] for name in getattr(config, "task_specific_params", None) or () if "_to_" in name
        ]
        own = [getattr(tokenizer, name, None) for name in ("source_lang", "target_lang")]
        known = [*tasks, *([own] if all(own) and not self.text.languages else [])]
        if self.tuning:
            is_fixed = self.text.prompt and not (self.text.prompt.names_languages or self.text.languages)
            known = list(map(list, self.tuning.languages.directions)) if is_fixed else []
        if not known or any(all(map(_fits, direction, one)) for one in known):
            return []
        return [f"The model was trained on {describe_directions(known)}, not on {describe_directions([direction])}."]

    def dtype_warnings(self, dtype: str | None) -> list[str]:
        overflows = dtype == "float16" and self.quirks.overflows_float16
        return ["T5 models overflow in float16. Use bfloat16 or float32."] * overflows


def _fits(wanted: str | None, own: str | None) -> bool:
    return not wanted or not own or is_same_language(wanted, own)


def _text_of(description: HfAssets) -> HfTokenizers:
    return HfTokenizers.of(
        description.tokenizer,
        description.config,
        description.generation,
        quirks_of(description.config).starts_with_language,
    )
