"""Fine-tuning a pretrained text model: which flags fit it, and the model to train."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import cast

import torch

from sockeye_like.config.options import as_typed, options_of
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import AS_RECORDED
from sockeye_like.data.text.prepared import PreparedCorpus
from sockeye_like.device.meta import weights_are_needed
from sockeye_like.families.family import Parent
from sockeye_like.families.hf.assets import UNTIED, is_wrongly_tied
from sockeye_like.families.hf.finetuning import UNTRACEABLE, describe_commit, refuse_flags, set_dropout
from sockeye_like.families.hf.module import native_name, use_fast_attention
from sockeye_like.families.hf_text.model import HfTextModel, try_architecture
from sockeye_like.families.hf_text.new_tokens import grow, seldom_read
from sockeye_like.families.hf_text.spec import HfTextSpec
from sockeye_like.families.text.collators import HfCollator, Padding
from sockeye_like.families.text.family import TextModelToTrain, TrainingInfo
from sockeye_like.families.text.options import TextSettings
from sockeye_like.families.warm_start import adapt, parameter_counts, warn_of_frozen_rows
from sockeye_like.nn.options import ModelOptions
from sockeye_like.tokenizers.hf import HfTokenizers
from sockeye_like.tokenizers.hf_splitter import HfSplitter, unknown_id
from sockeye_like.tokenizers.tokenizer import Frame, Tokenizers

logger = logging.getLogger(__name__)

_NEVER_IGNORED = (
    "lhuc",
    "source_factors",
    "subword_sampling",
    "neural_vocab_selection",
    "length_task",
    "end_of_prepending_tag",
    "transformer_block_prepended_cross_attention",
)
_ONLY_NATIVE = (*options_of(ModelOptions), "source_factors", "target_factors", "subword_sampling")


class TextFineTuning:
    """A run on a Hugging Face text model."""

    def __init__(self, settings: TextSettings, start: Parent) -> None:
        self._settings, self._origin, languages = settings, start.origin, settings.languages
        refuse_flags(settings, _ONLY_NATIVE, _NEVER_IGNORED)
        if settings.corpus.language_tag:
            raise UserError(
                "A pretrained model takes no --language-tag. Give --source-lang and --target-lang for each corpus."
            )
        run = HfTextSpec.read(start.run) if start.run else None
        parent = run if run and not start.needs_weights else HfTextSpec.read(start.source)
        if parent is run and start.origin["name"] == settings.start.finetune:
            parent = parent.as_published()
        #: Whether the parent was tuned itself and is gone. The run's copy may have more tokens than it had.
        self._is_parent_gone = parent is run
        if run:
            parent = dataclasses.replace(parent, text=dataclasses.replace(parent.text, by_variant=run.text.by_variant))
        parent = parent.for_corpus(languages, settings.task, settings.start.extend_vocab)
        if run and run.text.prompt and parent.text.prompt:
            parent = dataclasses.replace(parent, text=dataclasses.replace(parent.text, prompt=run.text.prompt))
        self._parent, self._frames = parent, list(map(parent.text.frame, languages.directions))
        self.tokenizers: Tokenizers = parent.text.tokenizers(languages.directions[0])
        self._files = parent.assets.files()
        set_dropout(parent.assets.config, settings, settings.model)
        self._dtype = getattr(torch, settings.start.lora.loaded_as)
        if settings.start.parent_is_modified or not (start.needs_weights and weights_are_needed()):
            self._network = parent.assets.empty_network(self._dtype, parent.rows if parent.training else None)
        else:
            self._network = parent.load_network(self._dtype)
            try_architecture(self._network)
            if is_wrongly_tied(self._network):
                self._record_two_matrices(settings)
        commit = describe_commit(start.source)
        self._described = f"{type(self._network).__name__} of {self._network.num_parameters():,} parameters{commit}"
        self.identity = AS_RECORDED if self._is_parent_gone else self._described

    def build(self, prepared: PreparedCorpus) -> TextModelToTrain:
        settings, statistics, parent = self._settings, prepared.info.statistics, self._parent
        training = TrainingInfo.of(settings.languages, prepared.info)
        is_extended = prepared.info.recipe["extended"]
        if is_extended and not self._is_parent_gone:
            parent = dataclasses.replace(parent, seldom_read=seldom_read(prepared, parent.rows, parent.seldom_read))
        config, has_encoder = parent.config(self._frames, training), parent.assets.config.is_encoder_decoder
        if any(length > most for length, most in zip(statistics.longest, config.shape.capacity or (), strict=True)):
            raise UserError(
                f"The data has lines of {as_typed(statistics.longest)} tokens, but this model has positions for "
                f"{as_typed(config.shape.capacity)}. Lower --max-seq-len."
            )
        tokens, grown = prepared.tokenizers.target.vocabulary.tokens, list[torch.nn.Parameter]()
        if is_extended:
            splitter = cast(HfSplitter, self.tokenizers.target.splitter)
            unknown = unknown_id(parent.text.tokenizer) if parent.quirks.writes_unknown else None
            grown = grow(self._network, prepared, unknown, list(filter(splitter.changes, tokens[parent.rows :])))
        # Neither our attention nor the fused kernel caps its scores.
        if parent.quirks.is_tested and not getattr(parent.assets.config, "attn_logit_softcapping", None):
            use_fast_attention(self._network, always_masks=settings.execution.execution == "compile")
        model = HfTextModel(self._network).computing_in(self._dtype)
        # Adapters can learn to use the rows of a few characters as they start, which spares training whole matrices.
        grown = grown if settings.start.extend_vocab else []
        also_trained = Path(settings.output) if self._is_parent_gone else grown
        start = adapt(model, settings.start, [model.output], also_trained, native_name)
        warn_of_frozen_rows(grown)
        start = dataclasses.replace(
            start, learning_rate=parent.quirks.learning_rates[bool(settings.start.lora.lora_rank)]
        )
        in_float16 = settings.precision.apex_amp or settings.precision.amp_dtype == "float16"
        return TextModelToTrain(
            model=model.train(),
            config=config,
            files=parent.files(self._origin, training, self._files),
            start=start,
            collator=HfCollator(self._frames[:1], has_encoder),
            training_collator=HfCollator(self._frames, has_encoder, prepared.info.corpora),
            output_layers=[model.output],
            embeddings={model.embeddings_name: tokens},
            summary=[
                f"Pretrained model: {self._origin['name']}, {self._described}",
                *self._describe_frames(parent.text),
                parameter_counts(model, native_name),
            ],
            warnings=[
                *(line for pair in settings.languages.directions for line in parent.warnings(pair)),
                *parent.dtype_warnings("float16" if in_float16 else None),
            ],
            padding=Padding(-1, parent.assets.positions) if parent.quirks.is_tested else None,
            untraceable=UNTRACEABLE,
            may_skip_parameters=model.drops_layers,
            overflows_float16=parent.quirks.overflows_float16,
        )

    def _record_two_matrices(self, settings: TextSettings) -> None:
        """A resume builds the network from the run's copy of the configuration, without the weights."""
        problem = f"{settings.start.finetune} has an output matrix of its own, but its config.json says that it is tied"
        if settings.execution.parallel == "fsdp":
            raise UserError(f'{problem}. For --parallel fsdp, put "{UNTIED}": true there.')
        logger.warning("%s. Both matrices are used.", problem)
        self._files["config.json"] = json.dumps(json.loads(self._files["config.json"]) | {UNTIED: True}).encode()

    def _describe_frames(self, text: HfTokenizers) -> list[str]:
        lines = [f"Each example: {_shown(frame, text)}" for frame in dict.fromkeys(self._frames)]
        return [*lines, "The validation data is in the first of these directions."] if len(lines) > 1 else lines


def _shown(frame: Frame, text: HfTokenizers) -> str:
    def spelled(side: int, before: tuple[int, ...], name: str, after: tuple[int, ...]) -> str:
        token = text.tokens[side].__getitem__
        return " ".join([*map(token, before), name, *map(token, after)])

    target = spelled(1, frame.before_target, "{target}", frame.after_target)
    if not text.prompt:
        return target
    source = spelled(0, frame.before_source, repr(text.prompt.sections[1])[1:-1], frame.after_source)
    return f"{source} -> {target}" if text.config.is_encoder_decoder else f"{source} {target}"
