"""What Whisper and the wav2vec2 family share: their files, and fine-tuning and exporting them.

A fine-tuned model's folder needs no hub: ``pretrained/`` has the configuration, the feature extractor and Whisper's
tokenizer, and ``params.*`` the weights under transformers' names.
"""

import abc
import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

from sockeye_like.config.options import options_of
from sockeye_like.core.errors import UserError
from sockeye_like.families.family import LoadOptions, Parent, pretrained_files, stored_weights
from sockeye_like.families.hf.assets import HfAssets, loading, read_config
from sockeye_like.families.hf.finetuning import UNTRACEABLE, describe_commit, refuse_flags, set_dropout
from sockeye_like.families.hf.module import HfModule, native_name
from sockeye_like.families.speech.batches import SampleLoader, SampleTask
from sockeye_like.families.speech.family import SpeechBuilder, SpeechData, SpeechFamily, SpeechModelToTrain
from sockeye_like.families.speech.options import RecognizerOptions, SpeechSettings
from sockeye_like.families.speech.recognizer import SpeechRecognizer
from sockeye_like.families.warm_start import adapt, parameter_counts
from sockeye_like.nn.fast_paths import swap_for_training
from sockeye_like.storage.model_dir import ModelDir
from sockeye_like.tokenizers.units import Units

logger = logging.getLogger(__name__)

_ONLY_NATIVE = (
    *options_of(RecognizerOptions),
    *("sample_rate", "num_mel_bins", "frequency_masks", "time_masks", "chunk_jitter", "teacher_model", "r_drop"),
)
_LORA_RATE = 1e-3


@dataclass(frozen=True)
class HfSpeechAssets(HfAssets):
    """All of a pretrained speech model but its weights, with its way from samples to input."""

    extractor: Any

    def _extract(self, sounds: Sequence[NDArray[Any]], samples: int, **more: Any) -> Mapping[str, Tensor]:
        rate = self.extractor.sampling_rate
        return dict(
            self.extractor(
                list(sounds), sampling_rate=rate, padding="max_length", max_length=samples, return_tensors="pt", **more
            )
        )


@dataclass(frozen=True)
class FineTuning:
    """What a run has read of its parent before the data."""

    settings: SpeechSettings
    parent: Parent
    network: Any
    dtype: torch.dtype
    #: transformers' files, as they were before the flags changed the dropout
    published_files: Mapping[str, bytes]

    @property
    def identity(self) -> str:
        width = self.network.config.hidden_size
        return f"{type(self.network).__name__} of width {width}{describe_commit(self.parent.source)}"

    def model_to_train(
        self,
        task: SampleTask,
        data: SpeechData,
        *,
        recognizer: SpeechRecognizer,
        summary: str,
        learning_rate: float,
        lenders: Mapping[str, str] | None = None,
        alphabet: Units | None = None,
        chance_perplexity: float = math.inf,
    ) -> SpeechModelToTrain:
        settings, model, origin = self.settings, cast(HfModule, task.model), self.parent.origin
        # An alphabet's layer is small, and may be new.
        also_trained = list(model.output.parameters()) if alphabet else []
        start = adapt(model, settings.start, [model.output], also_trained, native_name)
        swap_for_training(model)
        model.train()
        # A language for each group of the corpus, so that a resume need not find them again
        spoken = [group.language for group in data.training.groups] if data.training.languages else []
        languages = {
            "source_lang": spoken,
            "target_lang": recognizer.traits.target_lang,
            "lenders": dict(lenders or {}),
        }
        files = pretrained_files("speech", origin, languages, self.published_files)
        return SpeechModelToTrain(
            task=task,
            training=SampleLoader(data.training, task, settings, data.noises),
            validation=SampleLoader(data.validation, task, settings),
            recognizer=recognizer,
            units=alphabet,
            chance_perplexity=chance_perplexity,
            files=files | (alphabet.files() if alphabet else {}),
            start=dataclasses.replace(
                start, learning_rate=_LORA_RATE if settings.start.lora.lora_rank else learning_rate
            ),
            output_layers=[model.output],
            summary=[
                f"Pretrained model: {origin['name']}, {self.identity}",
                summary,
                parameter_counts(model, native_name),
            ],
            untraceable=UNTRACEABLE,
            may_skip_parameters=model.drops_layers,
        )


class HfSpeechFamily(SpeechFamily):
    assets: HfSpeechAssets

    @classmethod
    def builder(cls, settings: SpeechSettings, parent: Parent | None) -> SpeechBuilder:
        assert parent
        refuse_flags(settings, _ONLY_NATIVE, ("lhuc", "teacher_model"))
        modifier = settings.start.modifier
        parents_function = modifier.function if modifier and modifier.is_parents else None
        model = cls(parent.source, LoadOptions(modify_model=parents_function))
        for note in settings.without_effect(f"on a {parent.source.model_type} model", *model.unused_settings(settings)):
            logger.info("%s", note)
        model.check_languages(settings)
        files, dtype = model.assets.files(), getattr(torch, settings.start.lora.loaded_as)
        set_dropout(model.assets.config, settings, settings.recognizer.model)
        network = model.network(dtype) if parent.needs_weights else model.assets.empty_network(dtype)
        run = FineTuning(settings, parent, network, dtype, files)
        return SpeechBuilder(functools.partial(model.build, run), model, {"--finetune": run.identity})

    @abc.abstractmethod
    def unused_settings(self, settings: SpeechSettings) -> list[str]: ...

    def check_languages(self, settings: SpeechSettings) -> None:
        """Refuses a flag's language that it cannot be tuned on."""

    @abc.abstractmethod
    def build(self, run: FineTuning, data: SpeechData) -> SpeechModelToTrain: ...

    @abc.abstractmethod
    def network(self, dtype: torch.dtype = torch.float32) -> Any:
        """Loads the transformers network on the CPU, in evaluation mode, with any adapters merged."""

    def read_network(self, rows: int, dtype: torch.dtype) -> Any:
        """Reads published or fine-tuned weights. `rows` is the size of a fine-tuned model's output layer."""
        if self.source.is_published:
            return self.assets.load_network(self.source, dtype)
        if self.loads_later:
            return self.assets.empty_network(dtype, rows)
        weights, path = stored_weights(self.source, self.options.checkpoint)
        return self.assets.network_with(weights, rows, dtype, path)

    def as_published(self) -> Self:
        """Opens an export for transformers as a published model, whose tokens may be in another order."""
        folder = self.source.foreign_weights()
        return type(self)(ModelDir.open_for_training(folder), LoadOptions())

    def refuse_language_flags(self, *more: str) -> None:
        if flags := self.languages.changed("prompt", "system_prompt", "chat_template", *more):
            raise UserError(f"This speech model takes no {' or '.join(flags)}.")


def read_config_and_extractor(folder: Path, name: str) -> tuple[Any, Any]:
    config = read_config(folder, name)
    kind = (config.architectures or [config.model_type])[0]
    if "Classification" in kind or "XVector" in kind:
        raise UserError(f"{name} is a {kind}, which does not recognize speech here.")
    if not any((folder / file).is_file() for file in ("preprocessor_config.json", "processor_config.json")):
        raise UserError(f"{name} has no feature extractor. Save it beside the model: processor.save_pretrained().")
    with loading(name):
        return config, transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
