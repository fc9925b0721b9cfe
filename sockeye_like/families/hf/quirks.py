"""How Hugging Face's model types depart from the usual. Supporting one more is a row here, and a test."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from sockeye_like.tokenizers.options import SOURCE_PLACE


@dataclass(frozen=True, kw_only=True)
class Quirks:
    #: Whether the tests compare it with transformers. Any other text model is tried on an example when it is loaded.
    is_tested: bool = False
    #: The default for an encoder-decoder's input
    prompt: str = SOURCE_PLACE
    #: The default for tuning all weights, and for tuning adapters
    learning_rates: tuple[float, float] = (5e-5, 5e-4)
    overflows_float16: bool = False
    #: Whether it has learned to write its unknown token where a character is lacking
    writes_unknown: bool = False
    #: Whether every published model translates. Other types also summarize or answer.
    always_translates: bool = False
    #: Whether its decoder starts from the target's language token
    starts_with_language: bool = False
    #: Whether its output matrix is separate though its configuration says that it is tied
    has_untied_output: bool = False
    #: In a checkpoint that also takes images: where its text part lies, now and in older files
    text_prefixes: Mapping[str, str] = field(default_factory=dict)
    #: Whether its padding token must be banned in an export, since other programs would write it
    writes_padding: bool = False
    #: For CTranslate2's converter, which reads these from a configuration that no longer has them
    is_pre_norm: bool = True
    has_embedding_norm: bool = False
    #: Marian's own converter drops the padding token and starts from zeros, but fine-tuning changes that embedding.
    converts_as_bart: bool = False
    #: Whether padding changes a speech model's output, through convolutions that the mask does not reach
    sees_padding: bool = False


_T5_PROMPT = "translate {source_lang} to {target_lang}: {source}"
_TESTED = Quirks(is_tested=True)
# T5's weights are many times as large as other models', and so must its steps be.
_T5 = Quirks(is_tested=True, prompt=_T5_PROMPT, learning_rates=(1e-3, 2e-3), overflows_float16=True)
QUIRKS: dict[str, Quirks] = {
    "marian": Quirks(
        is_tested=True, always_translates=True, writes_padding=True, is_pre_norm=False, converts_as_bart=True
    ),
    "m2m_100": _TESTED,
    "mbart": Quirks(is_tested=True, starts_with_language=True, has_embedding_norm=True),
    "bart": Quirks(is_tested=True, is_pre_norm=False, has_embedding_norm=True),
    "t5": dataclasses.replace(_T5, writes_unknown=True),
    "mt5": dataclasses.replace(_T5, has_untied_output=True),
    "umt5": dataclasses.replace(_T5, is_tested=False),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gpt2"), _TESTED),
    "gemma2": Quirks(is_tested=True, overflows_float16=True),
    "gemma3_text": Quirks(
        is_tested=True, overflows_float16=True, text_prefixes={"model.language_model.": "model.", "language_model.": ""}
    ),
    **dict.fromkeys(("wav2vec2-conformer", "data2vec-audio"), Quirks(sees_padding=True)),
}


def quirks_of(config: object) -> Quirks:
    """The row for a transformers configuration."""
    return QUIRKS.get(getattr(config, "model_type", ""), Quirks())
