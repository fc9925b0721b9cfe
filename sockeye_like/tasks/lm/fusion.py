"""A language model that is to be fused into another model's search."""

from pathlib import Path

from sockeye_like.core.errors import UserError
from sockeye_like.data.text.vocabulary import Vocabulary
from sockeye_like.models.encoder_decoder import EncoderDecoder
from sockeye_like.tasks.translation.model_folder import StoredModel


def read_language_model(folder: str, vocabulary: Vocabulary) -> EncoderDecoder:
    stored = StoredModel.read(Path(folder))
    if stored.config.shape.has_source:
        raise UserError(f"--lm {folder} is a translation model. Give one that was trained with --task lm.")
    if stored.tokenizers.target.vocabulary.tokens != vocabulary.tokens:
        raise UserError(
            f"--lm {folder} has another vocabulary than the model. Train it with the model's vocab.trg.0.json as "
            "--target-vocab, and with its subword.model, if it has one, as --subword-model."
        )
    return stored.model
