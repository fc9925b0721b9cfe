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

from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction, describe_directions, is_same_language
from sockeye_like.families.family import pretrained_files, stored_weights
from sockeye_like.families.hf.assets import HfAssets
from sockeye_like.families.hf.quirks import Quirks, quirks_of
from sockeye_like.families.hf_text.model import in_their_layout
from sockeye_like.families.text.family import TextConfig, TextTraits, TrainingInfo
from sockeye_like.families.text.model import PlainShape
from sockeye_like.storage.model_dir import PRETRAINED, Export, ModelDir
from sockeye_like.tokenizers.hf import HfTokenizers
from sockeye_like.tokenizers.options import SOURCE_PLACE, LanguageOptions
from sockeye_like.tokenizers.prompts import MESSAGES, TARGET_TOKEN, TERMS, Prompt
from sockeye_like.tokenizers.tokenizer import Frame
from sockeye_like.tokenizers.vocabulary import read_tokens, vocabulary_name

logger = logging.getLogger(__name__)

#: Longer lines are translated in pieces, unless the model was tuned on such.
_USUAL_LENGTH = 512
#: The limit for a model whose positions are relative
_MOST_POSITIONS = 4096
#: Nothing is known of an untouched model's lengths, so its output may be four times as long as its input.
_ANY_LENGTH_RATIO = (1.0, 1.5)


@dataclass(frozen=True)
class HfTextSpec:
    """All of a model but its weights, which `load_network` reads."""

    source: ModelDir
    assets: HfAssets
    text: HfTokenizers
    #: The rows of the stored source embeddings
    rows: int
    #: None for a model as it was published
    training: TrainingInfo | None = None
    #: The characters that tuning has added, but has hardly met in a source
    seldom_read: str = ""

    @classmethod
    def read(cls, source: ModelDir) -> "HfTextSpec":
        assets = HfAssets.read(source)
        if source.is_published:
            return cls(source, assets, _tokenizers_of(assets), assets.config.vocab_size)
        with source.using_config():
            added = source.config[PRETRAINED]
            text = dataclasses.replace(
                _tokenizers_of(assets),
                tokens=[read_tokens(source.folder / vocabulary_name(side)) for side in ("src", "trg")],
                prompt=added["prompt"] and Prompt(**added["prompt"]),
                new_languages=list(added["new_languages"]),
                is_extended=bool(added["is_extended"]),
                by_variant=bool(added["by_variant"]),
            )
            seldom_read = str(added["seldom_read"])
        return cls(source, assets, text, len(text.tokens[0]), TrainingInfo.read(source), seldom_read)

    def files(
        self, origin: Mapping[str, Any], training: TrainingInfo, published: Mapping[str, bytes]
    ) -> dict[str, bytes]:
        """The files of a model folder, other than its vocabularies and weights."""
        prompt = self.text.prompt
        added = {
            "prompt": prompt and dataclasses.asdict(prompt) | {"fields": list(prompt.fields)},
            "new_languages": list(self.text.new_languages),
            "is_extended": self.text.is_extended,
            "seldom_read": self.seldom_read,
            "by_variant": self.text.by_variant,
        }
        return pretrained_files("translation" if prompt else "lm", {**origin, **added}, training.to_config(), published)

    @property
    def quirks(self) -> Quirks:
        return quirks_of(self.assets.config)

    def load_network(self, dtype: torch.dtype = torch.float32, checkpoint: int | None = None) -> Any:
        """transformers' module on the CPU, in evaluation mode, with any adapters merged."""
        if self.source.exported_for in ("transformers", "peft") or (
            self.source.is_published and not self.source.export
        ):
            return self.assets.load_network(self.source, dtype, self.rows)
        weights, path = stored_weights(self.source, checkpoint)
        return self.assets.network_with(in_their_layout(weights), self.rows, dtype, path)

    def as_published(self) -> "HfTextSpec":
        """A tuned model as it was published, though those weights are not at hand."""
        text = _tokenizers_of(self.assets)
        return dataclasses.replace(self, text=text, training=None, rows=len(text.tokens[0]), seldom_read="")

    def with_prompt(self, options: LanguageOptions, translates: bool) -> "HfTextSpec":
        """A copy with the prompt that `options` ask for. A tuned model keeps its prompt unless they give another."""
        config, prompt = self.assets.config, self.text.prompt
        if config.is_encoder_decoder and not translates:
            raise UserError(f"{self.source.name} has an encoder, so it is no language model. Leave out --task lm.")
        if self.training:
            trained = self.training.languages
            chat = options.chat_template if options.given("chat_template") else trained.chat_template
            texts = {name: getattr(options, name) or getattr(trained, name) for name in ("prompt", "system_prompt")}
            options = dataclasses.replace(options, **texts, chat_template=chat)
            if (*texts.values(), chat) != (trained.prompt, trained.system_prompt, trained.chat_template):
                prompt = None
        if translates and not prompt:
            default = f"{TARGET_TOKEN} {SOURCE_PLACE}" if self.text.reads_language_as_text else self.quirks.prompt
            prompt = Prompt.choose(options, self.assets.tokenizer, default if config.is_encoder_decoder else None)
        return dataclasses.replace(self, text=dataclasses.replace(self.text, prompt=prompt if translates else None))

    def for_corpus(self, languages: LanguageOptions, task: str, extend: bool | None) -> "HfTextSpec":
        """A copy with the prompt and the language tokens of a corpus. A language that it lacks is refused here."""
        export = self.source.export or Export.find(self.source.folder)
        if export and export.languages.get("prompt") and not languages.prompt:
            logger.warning(
                "%s was exported with a --prompt for decoding. Give it again to train with it.", export.folder
            )
        prompted = self.with_prompt(languages, translates=task != "lm")
        text = prompted.text
        # By default it gains only characters, since a language that it lacks may be a typo.
        if extend or (extend is None and text.tokens[0] == text.tokens[1]):
            text = text.extended(languages.directions if extend else ())
        for direction in languages.directions:
            text.frame(direction)
        # A corpus is encoded once, and only the frame around it differs by direction.
        if len({(prompt.sections[1], prompt.system) for prompt in map(text.prompt_for, languages.directions)}) > 1:
            raise UserError(
                "With several directions, name the languages before the prompt's first field or after its last."
            )
        return dataclasses.replace(prompted, text=text)

    def direction(self, options: LanguageOptions) -> Direction:
        """The languages to decode in: those that are given, and for the rest those that the model was tuned on."""
        ((source, target),) = options.directions
        known = dict.fromkeys(self.training.languages.directions if self.training else [(None, None)])
        fitting = [pair for pair in known if _fits((source, target), pair)] or list(known)
        choices = list(dict.fromkeys((source or pair[0], target or pair[1]) for pair in fitting))
        if len(choices) > 1:
            listed = describe_directions(known)
            raise UserError(f"This model was tuned on {listed}. Choose with --source-lang and --target-lang.")
        return choices[0]

    def config(
        self, frames: Sequence[Frame], training: TrainingInfo | None, direction: Direction = (None, None)
    ) -> TextConfig:
        source, target = (max(frame.lengths[side] for frame in frames) for side in (0, 1))
        positions = self.assets.positions or _MOST_POSITIONS
        trained = training.max_lengths if training else (1, 1)
        if not self.text.prompt:
            capacity = 0, positions - target
        elif self.assets.config.is_encoder_decoder:
            capacity = positions - source, positions - target
        else:
            # Both sides share the positions.
            room = positions - source - target
            share = room * (trained[0] or trained[1]) // ((trained[0] or trained[1]) + trained[1])
            capacity = share, room - share
        if min(capacity[not self.text.prompt :]) < 1:
            raise UserError(f"The prompt leaves no room in this model's {positions} positions. Shorten it.")
        first, second = (min(most, max(seen, _USUAL_LENGTH)) for most, seen in zip(capacity, trained, strict=True))
        fields = self.text.prompt.fields if self.text.prompt else ()
        ratio = training.length_ratio if training and trained[0] and not fields else _ANY_LENGTH_RATIO
        # A published model may as well summarize or answer, unless it is given a target language.
        traits = TextTraits(direction, False, bool(direction[1]) or self.quirks.always_translates)
        if training and trained[0]:
            traits = training.traits._replace(direction=direction) if any(direction) else training.traits
        traits = traits._replace(seldom_read=self.seldom_read, takes_terms=traits.takes_terms and TERMS not in fields)
        if MESSAGES in fields:
            traits = traits._replace(is_translation=False)
        return TextConfig(PlainShape((first, second), capacity), ratio, traits)

    def warnings(self, direction: Direction) -> list[str]:
        """Where a model's languages are not tokens, a wrong one would show only in its output."""
        config, tokenizer = self.assets.config, self.assets.tokenizer
        tasks = [
            name.split("_")[1::2] for name in getattr(config, "task_specific_params", None) or () if "_to_" in name
        ]
        stated = [getattr(tokenizer, name, None) for name in ("source_lang", "target_lang")]
        known = [*tasks, *([stated] if all(stated) and not self.text.languages else [])]
        if self.training:
            is_fixed = self.text.prompt and not (self.text.prompt.names_languages or self.text.languages)
            known = list(map(list, self.training.languages.directions)) if is_fixed else []
        if not known or any(_fits(direction, pair) for pair in known):
            return self.text.near_misses(direction)
        return [f"The model was trained on {describe_directions(known)}, not on {describe_directions([direction])}."]

    def dtype_warnings(self, dtype: str | None) -> list[str]:
        overflows = dtype == "float16" and self.quirks.overflows_float16
        return ["This kind of model overflows in float16. Use bfloat16 or float32."] * overflows


def _fits(wanted: Direction, known: Sequence[str | None]) -> bool:
    pairs = zip(wanted, known, strict=False)
    return all(is_same_language(code, other) for code, other in pairs if code and other)


def _tokenizers_of(assets: HfAssets) -> HfTokenizers:
    starts_with_language = quirks_of(assets.config).starts_with_language
    return HfTokenizers.of(assets.tokenizer, assets.config, assets.generation, starts_with_language)
