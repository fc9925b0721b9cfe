"""The frozen text models whose predictions a student learns to match (Hinton et al., 2015)."""

import dataclasses
from typing import cast

import torch

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.tokenizers import Tokenizers
from sockeye_like.losses.cross_entropy import SoftTargets
from sockeye_like.models.number_types import cast_model
from sockeye_like.models.protocol import TextModel, TextShape
from sockeye_like.runtime.weight_files import digest_of_weights
from sockeye_like.tasks.translation.batches import Framing, PairBatch, PretrainedFraming
from sockeye_like.tasks.translation.inference import read_model
from sockeye_like.tasks.translation.options import TextSettings


class Teachers:
    def __init__(self, settings: TextSettings) -> None:
        languages = settings.languages
        # A language would make a decoder-only model translate.
        target = () if settings.task == "lm" else languages.target_lang[:1]
        languages = dataclasses.replace(languages, source_lang=languages.source_lang[:1], target_lang=target)
        self._loaded = [(name, read_model(name, languages, None)) for name in settings.teacher.teacher_model or ()]
        self._models = [one.model.requires_grad_(False) for _, one in self._loaded]
        self._share = settings.teacher.teacher_share
        self.digest = " ".join(digest_of_weights(model.state_dict()) for model in self._models)

    def tokenizers_for_student(self, settings: TextSettings) -> Tokenizers:
        """For a new model of ours."""
        name, tokenizers = self._loaded[0][0], self._loaded[0][1].tokenizers
        if tokenizers.signature:
            raise UserError(
                f"--teacher-model {name} has a tokenizer that this program's own models cannot take. Give --finetune a "
                "smaller model of its family, or train the student on the teacher's translations."
            )
        if tokenizers.factor_counts != list(map(len, settings.corpus.factors.files)):
            raise UserError(f"The training data needs the factors of --teacher-model {name}.")
        if settings.model.ties_embeddings and len({side.vocabulary.tokens for side in tokenizers}) > 1:
            raise UserError(f"--teacher-model {name} has two vocabularies. Add --weight-tying-type trg_softmax.")
        return tokenizers

    def check_fits(self, tokenizers: Tokenizers, framing: Framing, shape: TextShape) -> None:
        """With those of the student."""
        for name, teacher in self._loaded:
            theirs = teacher.config.shape
            if teacher.tokenizers.files() != tokenizers.files():
                raise UserError(
                    f"--teacher-model {name} has other vocabularies or subwords than the student. Prepare the data "
                    "with --finetune and the teacher's folder, or train the student on the teacher's translations."
                )
            if (teacher.framing.start, theirs.has_source) != (framing.start, shape.has_source) or not (
                set(shape.tags) <= set(theirs.tags) and teacher.framing.is_tagged == framing.is_tagged
            ):
                raise UserError(f"--teacher-model {name} differs from the student in task, languages or language tags.")
            if isinstance(framing, PretrainedFraming) and teacher.frame != framing.frames[0]:
                raise UserError(f"--teacher-model {name} has another prompt than the student. Give the same --prompt.")
            if any(
                own > most for own, most in zip(shape.max_lengths, theirs.capacity or shape.max_lengths, strict=True)
            ):
                raise UserError(f"--teacher-model {name} has too few positions for this --max-seq-len. Lower it.")

    @torch.no_grad()
    def targets(self, batch: PairBatch, dtype: torch.dtype) -> SoftTargets:
        """For each of the batch's labels. The teachers compute in the student's `dtype`."""
        predictors = []
        for module in self._models:
            first = next(module.parameters())
            if (first.device, first.dtype) != (batch.target.device, dtype):
                cast_model(module, batch.target.device, dtype)
            model = cast(TextModel, module)
            hidden = model(batch.source, batch.target)[0].flatten(0, 1).index_select(0, batch.places)
            predictors.append((hidden.to(dtype), model.output))
        return SoftTargets(self._share, predictors)
