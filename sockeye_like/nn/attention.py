"""Multi-head attention without biases. Fused projections hold all of Q, then all of K, then all of V."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.products import linear


@dataclass
class KeysAndValues:
    """Both (rows, heads, positions, head size)."""

    keys: Tensor
    values: Tensor

    def contiguous(self) -> "KeysAndValues":
        return KeysAndValues(self.keys.contiguous(), self.values.contiguous())

    def select(self, rows: Tensor) -> "KeysAndValues":
        return KeysAndValues(self.keys.index_select(0, rows), self.values.index_select(0, rows))


def padding_bias(is_padding: Tensor, dtype: torch.dtype) -> Tensor:
    """From (rows, positions) to the (rows, 1, 1, positions) term that hides padding from attention."""
    return torch.zeros_like(is_padding, dtype=dtype).masked_fill(is_padding, float("-inf"))[:, None, None, :]


def rotations(states: Tensor, head_size: int) -> Tensor:
    """(2, positions, head size): the cosines and signed sines by which rotary positions turn queries and keys."""
    speeds = 10000 ** -(torch.arange(0, head_size, 2, device=states.device) / head_size)
    angles = torch.arange(states.size(1), device=states.device)[:, None] * speeds
    return torch.stack((angles.cos().repeat(1, 2), torch.cat((-angles.sin(), angles.sin()), 1))).to(states.dtype)


class _Attention(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.head_size = size // heads
        self.dropout = Dropout(dropout)
        self.output = nn.Linear(size, size, bias=False)

    def _split_heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """From (rows, positions, parts x size) to that many of (rows, heads, positions, head size)."""
        parts = projected.unflatten(2, (-1, self.heads, self.head_size)).unbind(2)
        return tuple(part.transpose(1, 2) for part in parts)

    def _attend(self, queries: Tensor, memory: KeysAndValues, bias: Tensor | None, causal: bool = False) -> Tensor:
        if self.training and queries.device.type == "cpu":
            # The fused CPU kernel has no dropout, and in bfloat16 its backward pass takes as long as all else.
            if causal:
                bias = queries.new_full((queries.size(2), queries.size(2)), float("-inf")).triu(1)
            # Keys come first, since a softmax along a last axis shorter than a vector register is ten times slower.
            # Left to itself, the product would copy the queries after transposing them, which is slow too.
            scores = memory.keys @ queries.contiguous().mT
            scale = self.head_size**-0.5
            scores = scores * scale if bias is None else torch.add(bias.mT.to(scores.dtype), scores, alpha=scale)
            context = self.dropout(scores.softmax(2)).mT @ memory.values
        else:
            context = nn.functional.scaled_dot_product_attention(
                queries,
                memory.keys,
                memory.values,
                attn_mask=bias,
                dropout_p=self.dropout.rate if self.training else 0.0,
                is_causal=causal,
            )
        return linear(self.output, context.transpose(1, 2).flatten(2))


class SelfAttention(_Attention):
    def __init__(self, size: int, heads: int, dropout: float) -> None:
        super().__init__(size, heads, dropout)
        self.query_key_value = nn.Linear(size, 3 * size, bias=False)

    def forward(
        self, states: Tensor, bias: Tensor | None = None, causal: bool = False, turns: Tensor | None = None
    ) -> Tensor:
        """`turns` are `rotations`."""
        queries, keys, values = self._split_heads(linear(self.query_key_value, states))
        if turns is not None:
            queries, keys = (one * turns[0] + one.roll(self.head_size // 2, 3) * turns[1] for one in (queries, keys))
        return self._attend(queries, KeysAndValues(keys, values), bias, causal)


class CrossAttention(_Attention):
    def __init__(self, size: int, memory_size: int, heads: int, dropout: float) -> None:
        super().__init__(size, heads, dropout)
        self.query = nn.Linear(size, size, bias=False)
        self.key_value = nn.Linear(memory_size, 2 * size, bias=False)

    def project(self, memory: Tensor) -> KeysAndValues:
        return KeysAndValues(*self._split_heads(linear(self.key_value, memory)))

    def forward(self, states: Tensor, memory: KeysAndValues, bias: Tensor) -> Tensor:
        (queries,) = self._split_heads(linear(self.query, states))
        return self._attend(queries, memory, bias)
