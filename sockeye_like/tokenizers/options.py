"""Settings for subwords, languages and prompts."""

from collections.abc import Iterator
from dataclasses import dataclass

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, having, not_having, option, strictly
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import Direction

SIDES = ("source", "target")
SOURCE_PLACE = "{source}"
#: The prompt of a model that is given conversations
CONVERSATION = "{messages}"
_LANGUAGES = kinds.several(kinds.NAME)
NEEDS_SUBWORDS = "{flags} needs --subword unigram or --subword bpe."
_DECIDERS = ("subword", "subword_model")
_LEARNED_OR_GIVEN = "--subword learns a model and --subword-model takes one. Use one of them."


@dataclass(frozen=True, kw_only=True)
class SubwordOptions(Options):
    """Subword tokenizer."""

    subword: str = option(
        "auto",
        kinds.choice("auto", "none", "unigram", "bpe"),
        "Train a SentencePiece tokenizer of this type. auto: unigram with byte fallback if the text is raw, and none "
        "if it is tokenized, or for speech.",
        requires=strictly(
            not_having(
                "--subword-model", lambda subwords: subwords.learned and subwords.subword_model, "subword_model"
            ),
            _LEARNED_OR_GIVEN,
        ),
    )
    subword_vocab_size: int = option(
        8000, kinds.integer(8), "The most pieces that --subword may learn.",
        requires=strictly(having("--subword", lambda subwords: subwords.may_learn, *_DECIDERS), NEEDS_SUBWORDS),
    )  # fmt: skip
    subword_model: str | None = option(
        None, kinds.INPUT_FILE, "The text is raw: tokenize it with this SentencePiece model.",
        change=Change.PER_WORKER,
        requires=strictly(not_having("--subword", lambda subwords: subwords.learned, "subword"), _LEARNED_OR_GIVEN),
    )  # fmt: skip

    @property
    def learned(self) -> str | None:
        """The type of tokenizer that is sure to be learned."""
        return None if self.subword in ("auto", "none") else self.subword

    @property
    def may_learn(self) -> bool:
        return bool(self.learned) or (self.subword == "auto" and not self.subword_model)

    @property
    def is_raw(self) -> bool:
        return bool(self.learned or self.subword_model)


@dataclass(frozen=True, kw_only=True)
class LanguageOptions(Options):
    """Languages and prompt."""

    source_lang: tuple[str, ...] = option(
        (), _LANGUAGES, "The source language, such as en or the model's own code. In training, one or one a corpus."
    )
    target_lang: tuple[str, ...] = option((), _LANGUAGES, "The target language, likewise. Speech is then translated.")
    prompt: str | None = option(
        None,
        kinds.TEXT,
        "A pretrained model's input: a template with {source}, and perhaps {source_lang}, {target_lang}, {terms}, "
        "{previous}, any {column} and \\n. {messages} alone takes conversations.",
    )
    system_prompt: str | None = option(None, kinds.TEXT, "The system's message before it. It may have fields too.")
    chat_template: bool = option(True, kinds.SWITCH, "Put the prompt into the model's chat template, if it has one.")

    @property
    def directions(self) -> list[Direction]:
        """The source and target language of each corpus, or one pair for all."""
        count = max(1, len(self.source_lang), len(self.target_lang))
        sides = self.source_lang, self.target_lang
        filled = [codes if len(codes) == count else (codes or (None,)) * count for codes in sides]
        return list(zip(*filled, strict=True))

    def refuse_prompt(self) -> None:
        """Native models take no prompt."""
        if flags := self.changed("prompt", "system_prompt", "chat_template"):
            raise UserError(f"{' and '.join(flags)}: only for pretrained models from transformers.")

    def decoding_errors(self) -> Iterator[str]:
        if len(self.directions) > 1:
            yield "--source-lang and --target-lang take one language each here."

    def extra_errors(self) -> Iterator[str]:
        if CONVERSATION in (self.system_prompt or "") or SOURCE_PLACE in (self.system_prompt or ""):
            yield f"{SOURCE_PLACE} and {CONVERSATION} belong in --prompt, not in --system-prompt."
        if self.prompt != CONVERSATION and CONVERSATION in (self.prompt or ""):
            yield f"{CONVERSATION} is the whole --prompt. For instructions, add --system-prompt."
        elif self.prompt not in (None, CONVERSATION) and str(self.prompt).count(SOURCE_PLACE) != 1:
            yield f"--prompt must hold {SOURCE_PLACE} once, such as 'English: {SOURCE_PLACE}\\nGerman:'."
        if len({len(self.source_lang), len(self.target_lang)} - {0, 1}) > 1:
            yield "--source-lang and --target-lang need as many languages, or only one."
