"""Sockeye's parameters under our names and in our layout."""

import re
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.weights import Weights, belonging_to_the_config

_RENAMINGS = [
    (r"^embedding_(source|target)\.embedding", r"\1_embedding"),
    (r"^embedding_(source|target)\.factor_embeds\.(\d+)\.weight", r"\1_embedding.factor_\2"),
    (r"^factor_output_layers\.", "factor_output_"),
    (r"^output_layer", "output"),
    (r"^nvs\.project_vocab", "selection.projection"),
    (r"^length_ratio\.", "length_predictor."),
    (r"\.pos_embedding\.", ".positions."),
    (r"\.final_process\.", ".final."),
    (r"\.layer_norm\.", ".norm."),
    (r"autoregr_layer\.", "self_attention."),
    (r"enc_attention\.", "cross_attention."),
    (r"\.ff\.ff1\.", ".ff.expand."),
    (r"\.ff\.ff2\.", ".ff.contract."),
    (r"\.ff\.linear\.", ".ff.gate."),
    (r"([._])ff\.", r"\1feed_forward."),
    (r"\.pre_", ".before_"),
    (r"\.post_", ".after_"),
    (r"\.ff_in\.", ".query_key_value."),
    (r"\.ff_q\.", ".query."),
    (r"\.ff_kv\.", ".key_value."),
    (r"\.ff_out\.", ".output."),
]


def in_our_layout(weights: Weights, options: ModelOptions, wanted: Collection[str], path: Path) -> Weights:
    """Convert the weights if they are Sockeye's. `wanted` are the names that the model has."""
    if "output_layer.weight" not in weights:
        return weights
    with belonging_to_the_config(path):
        ours = from_sockeye(weights, options)
    # Sockeye saves the words' table again for each factor that shares it.
    copies = [name for name in ours if "_embedding.factor_" in name and name not in wanted]
    shared = [name for name in copies if torch.equal(ours[name], ours[name.partition(".")[0] + ".weight"])]
    # A model may do without the length predictor.
    unused = [name for name in ours if name.startswith("length_predictor.") and name not in wanted]
    return {name: tensor for name, tensor in ours.items() if name not in (*shared, *unused)}


def our_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS:
        name = re.sub(pattern, replacement, name)
    return name


def from_sockeye(weights: Weights, options: ModelOptions) -> Weights:
    """A name that is not known stays foreign, so that loading the result fails on it."""
    result = {}
    for name, tensor in weights.items():
        # Some versions of Sockeye save second copies from their traces.
        if "traced" in name or "cached" in name:
            continue
        name = our_name(name)
        heads = options.transformer_attention_heads[name.startswith("decoder.")]
        if name.endswith(".key_value.weight"):
            tensor = _keys_then_values(tensor, heads)
        elif name.endswith(".query_key_value.weight"):
            queries = len(tensor) // 3
            tensor = torch.cat((tensor[:queries], _keys_then_values(tensor[queries:], heads)))
        result[name] = tensor
    return result


def _keys_then_values(weight: Tensor, heads: int) -> Tensor:
    """On disk Sockeye has each head's keys followed by that head's values."""
    return weight.view(heads, 2, -1, weight.shape[1]).transpose(0, 1).reshape(weight.shape)
