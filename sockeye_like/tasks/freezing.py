"""Which parameters of a model are not trained."""

import difflib
import fnmatch
import re

from torch import nn

from sockeye_like.config.train import TrainConfig
from sockeye_like.errors import UserError
from sockeye_like.models.sockeye_weights import our_name

#: A speech model's subsampling counts as its source embedding.
_SOURCE_EMBEDDING = r"(source_embedding|subsampling)\."


def freeze(model: nn.Module, config: TrainConfig) -> None:
    by_name = dict(model.named_parameters(remove_duplicate=False))
    for pattern in config.fixed_param_names:
        if not (names := fnmatch.filter(by_name, pattern) or fnmatch.filter(by_name, our_name(pattern))):
            (nearest,) = difflib.get_close_matches(our_name(pattern), by_name, 1, 0)
            raise UserError(f"--fixed-param-names: no parameter is named {pattern}. The nearest is {nearest}.")
        for name in names:
            by_name[name].requires_grad_(False)
    trained = _trained(config)
    # As in Sockeye, a tied matrix goes by its first name, which is that of an embedding.
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= bool(re.match(trained, name))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter of this model is frozen, so there is nothing to train.")


def _trained(config: TrainConfig) -> str:
    """A pattern for the beginnings of the names."""
    if config.lhuc:
        return r".*\.lhuc\."
    encoder_depth, decoder_depth = config.num_layers
    lower_half = "|".join(map(str, range(encoder_depth // 2)))
    outer = rf"(encoder\.layers\.(0|{encoder_depth - 1})|decoder\.layers\.(0|{decoder_depth - 1}))\."
    return {
        None: "",
        "all_except_decoder": r"(decoder|predictor)\.",
        "all_except_outer_layers": outer,
        "all_except_embeddings": rf"{_SOURCE_EMBEDDING}|target_embedding\.",
        "all_except_output_proj": r"(output|ctc)\.",
        "all_except_feed_forward": r".*\.(feed_forward|first|second)\.(expand|contract)\.",
        "encoder_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.)",
        "encoder_half_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.layers\.({lower_half})\.)",
    }[config.fixed_param_strategy]
