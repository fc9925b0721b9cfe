"""Our CPU attention for training, as one of transformers' attention functions."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from sockeye_like.nn.attention import causal_bias, training_attention_on_cpu
from sockeye_like.nn.dropout import dropout as masked

_NAME = "sockeye_like"
#: From so many keys, the fused kernel is faster in float32, and keeps far less for the backward pass.
_LONG = 96


def use_fast_attention(network: Any) -> None:
    """Outside of training on a CPU, it is the fused kernel as before."""
    transformers.AttentionInterface.register(_NAME, _attention)
    transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
    # T5's encoder and decoder each have a configuration of their own.
    for part in network.modules():
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation(_NAME)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **more: Any
) -> tuple[Tensor, None]:
    """`mask` is true where a query may look. It is None where nothing but the future is hidden."""
    is_long = key.size(2) >= _LONG
    if (is_long and query.dtype == torch.float32 and not more.get("dropout")) or not (module.training and query.is_cpu):
        return sdpa_attention_forward(module, query, key, value, mask, **more)
    if (group := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    bias = None
    if mask is not None:
        bias = query.new_zeros(mask.shape).masked_fill_(~mask, float("-inf"))
    elif module.is_causal if more.get("is_causal") is None else more["is_causal"]:
        bias = causal_bias(query)
    if (positions := more.get("position_bias")) is not None:
        bias = positions if bias is None else positions + bias
    scale, rate = more.get("scaling") or query.size(3) ** -0.5, more.get("dropout", 0.0)
    context = training_attention_on_cpu(query, key, value, bias, scale, lambda weights: masked(weights, rate), is_long)
    return context.transpose(1, 2).contiguous(), None
