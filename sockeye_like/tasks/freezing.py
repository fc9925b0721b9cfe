"""Which parameters of a model are frozen, and how many it has."""

import difflib
import fnmatch
import logging
import re
from collections.abc import Callable, Sequence

from torch import nn

from sockeye_like.config.finetuning import StartOptions
from sockeye_like.core.errors import UserError
from sockeye_like.models.convert.sockeye import our_name

logger = logging.getLogger(__name__)

#: A speech model's subsampling counts as its source embedding.
_SOURCE_EMBEDDING = r"(source_embedding|subsampling)\."


def freeze(model: nn.Module, settings: StartOptions, only_lhuc: bool, in_our_terms: Callable[[str], str]) -> None:
    """`in_our_terms` tells what a pretrained model's parameters would be called in ours."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    for pattern in settings.fixed_param_names:
        if not (names := fnmatch.filter(by_name, pattern) or fnmatch.filter(by_name, our_name(pattern))):
            (nearest,) = difflib.get_close_matches(our_name(pattern), by_name, 1, 0)
            raise UserError(f"--fixed-param-names: no parameter is named {pattern}. The nearest is {nearest}.")
        for name in names:
            by_name[name].requires_grad_(False)
    trained = r".*\.lhuc\." if only_lhuc else _trained(settings, list(map(in_our_terms, by_name)))
    # As in Sockeye, a tied matrix goes by its first name, which is that of an embedding.
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= bool(re.match(trained, in_our_terms(name)))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter of this model is frozen, so there is nothing to train.")
    if settings.fixed_param_strategy and all(re.match(trained, in_our_terms(name)) for name in by_name):
        logger.warning("--fixed-param-strategy %s freezes nothing of this model.", settings.fixed_param_strategy)


def _trained(settings: StartOptions, names: Sequence[str]) -> str:
    """A pattern for the beginnings of the names."""
    encoder_depth, decoder_depth = (
        len({match[0] for name in names if (match := re.match(rf"{side}\.layers\.\d+", name))})
        for side in ("encoder", "decoder")
    )
    lower_half = "|".join(map(str, range(encoder_depth // 2)))
    outer = rf"(encoder\.layers\.(0|{encoder_depth - 1})|decoder\.layers\.(0|{decoder_depth - 1}))\."
    return {
        None: "",
        "all_except_decoder": r"(decoder|predictor)\.",
        "all_except_outer_layers": outer,
        "all_except_embeddings": rf"{_SOURCE_EMBEDDING}|target_embedding\.",
        "all_except_output_proj": r"(output|ctc|selection)\.",
        "all_except_feed_forward": r".*\.(feed_forward|first|second)\.(expand|contract)\.",
        "encoder_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.)",
        "encoder_half_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.layers\.({lower_half})\.)",
    }[settings.fixed_param_strategy]


def parameter_counts(model: nn.Module, in_our_terms: Callable[[str], str] = str) -> str:
    def count(*parts: str) -> int:
        return sum(one.numel() for name, one in model.named_parameters() if in_our_terms(name).split(".")[0] in parts)

    total = sum(parameter.numel() for parameter in model.parameters())
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    encoder, decoder = count("subsampling", "encoder"), count("decoder", "predictor")
    return (
        f"Parameters: {total:,} total, {encoder:,} encoder, {decoder:,} decoder, "
        f"{total - encoder - decoder:,} embeddings and output layer, {frozen:,} frozen"
    )
