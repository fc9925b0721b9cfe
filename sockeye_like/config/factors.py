"""Settings for factors: further annotations of each token, in files that match the text token for token."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sockeye_like.config import kinds
from sockeye_like.config.options import Change, Options, flag, option
from sockeye_like.errors import UserError

SIDES = ("source", "target")

_FILES, _SWITCHES = kinds.several(kinds.INPUT_FILE), kinds.several(kinds.SWITCH)
_SIZES, _WAYS = kinds.several(kinds.integer(1)), kinds.several(kinds.choice("sum", "average", "concat"))


def factor_files(help: str, *aliases: str) -> Any:
    return option((), _FILES, help, *aliases, change=Change.PER_WORKER)


def for_each_factor(options: Options, name: str, count: int, otherwise: Any) -> list[Any]:
    """One value serves all factors."""
    values = list(getattr(options, name, ())) or [otherwise]
    if len(values) not in (1, count):
        raise UserError(
            f"{flag(name)} has {len(values)} values, but that side has {count} factors. Give one, or one each."
        )
    return values * count if len(values) == 1 else values


@dataclass(frozen=True, kw_only=True)
class FactorTextOptions(Options):
    """Factors: text."""

    source_factors: tuple[str, ...] = factor_files("A file for each factor of --source.", "-sf")
    target_factors: tuple[str, ...] = factor_files("A file for each factor of --target.", "-tf")


@dataclass(frozen=True, kw_only=True)
class FactorCorpusOptions(FactorTextOptions):
    """Factors: vocabularies."""

    source_factor_vocabs: tuple[str, ...] = factor_files("Use these vocabularies, one for each source factor.")
    target_factor_vocabs: tuple[str, ...] = factor_files("Use these vocabularies, one for each target factor.")
    source_factors_use_source_vocab: tuple[bool, ...] = option((), _SWITCHES, "Which take the words' vocabulary.")
    target_factors_use_target_vocab: tuple[bool, ...] = option((), _SWITCHES, "Which take the words' vocabulary.")

    def factors_with_the_words_vocabulary(self, side: str) -> list[bool]:
        """Sharing the words' embeddings implies it."""
        names = f"{side}_factors_use_{side}_vocab", f"{side}_factors_share_embedding"
        count = len(getattr(self, f"{side}_factors"))
        return list(map(any, zip(*(for_each_factor(self, name, count, False) for name in names), strict=True)))

    def own_faults(self) -> Iterator[str]:
        for side in SIDES:
            files, vocabularies = getattr(self, f"{side}_factors"), getattr(self, f"{side}_factor_vocabs")
            if files and len(vocabularies) not in (0, len(files)):
                yield f"--{side}-factor-vocabs needs one file for each of the {len(files)} --{side}-factors."

    def own_notes(self) -> Iterator[str]:
        for side in SIDES:
            if not getattr(self, f"{side}_factors"):
                names = f"{side}_factor_vocabs", f"{side}_factors_use_{side}_vocab"
                yield from self.without_effect(f"without --{side}-factors", *names)


@dataclass(frozen=True, kw_only=True)
class FactorTrainingOptions(Options):
    """Factors: validation and model."""

    validation_source_factors: tuple[str, ...] = factor_files("The factors of --validation-source.", "-vsf")
    validation_target_factors: tuple[str, ...] = factor_files("The factors of --validation-target.", "-vtf")
    source_factors_combine: tuple[str, ...] = option(("sum",), _WAYS, "How each joins the word's embedding.", "-sfc")
    target_factors_combine: tuple[str, ...] = option(("sum",), _WAYS, "How each joins the word's embedding.", "-tfc")
    source_factors_num_embed: tuple[int, ...] = option((), _SIZES, "The width of each; concat adds it to the model's.")
    target_factors_num_embed: tuple[int, ...] = option((), _SIZES, "The width of each; concat adds it to the model's.")
    source_factors_share_embedding: tuple[bool, ...] = option((False,), _SWITCHES, "Which take the words' table.")
    target_factors_share_embedding: tuple[bool, ...] = option((False,), _SWITCHES, "Which take the words' table.")
    target_factors_weight: tuple[float, ...] = option(
        (1.0,), kinds.several(kinds.NOT_NEGATIVE), "The weight of each one's loss."
    )

    def own_faults(self) -> Iterator[str]:
        for side in SIDES:
            if "concat" in getattr(self, f"{side}_factors_combine") and not getattr(self, f"{side}_factors_num_embed"):
                yield f"--{side}-factors-combine concat needs --{side}-factors-num-embed."

    def own_notes(self) -> Iterator[str]:
        for side in SIDES:
            if not getattr(self, f"validation_{side}_factors"):
                names = [f"{side}_factors_{name}" for name in ("combine", "num_embed", "share_embedding")]
                yield from self.without_effect(
                    f"without {side} factors", *names, *["target_factors_weight"] * (side == "target")
                )
