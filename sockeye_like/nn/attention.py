"""Multi-head attention without biases, and its cache. Fused projections hold all of Q, then of K, then of V.

States are (rows, positions, size). With a cache they are those of the newest position alone, (rows, size).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.device import cuda
from sockeye_like.nn.dropout import Dropout

#: Each is (rows, key-value heads, positions, head size)
KeysAndValues = tuple[Tensor, Tensor]


class Rows:
    """The hypotheses of one step. The sentences follow each other, each with as many rows as `widths` says."""

    def __init__(self, parents: Sequence[int], widths: Sequence[int], device: torch.device) -> None:
        #: For each row, the row of the step before that it continues
        self.parents = cuda.indices(parents, device)
        self._shape = len(widths), max(widths)
        self._places: Tensor | None = None
        if min(widths) < max(widths):
            self._places = cuda.indices(np.flatnonzero(np.arange(max(widths)) < np.array(widths)[:, None]), device)

    def by_sentence(self, rows: Tensor, heads: int, head_size: int) -> Tensor:
        """From (rows, size) to (sentences, heads, the most rows of one, head size), padded with zeros."""
        sentences, width = self._shape
        if width == 1:
            return rows.view(sentences, heads, 1, head_size)
        if self._places is not None:
            rows = rows.new_zeros(sentences * width, rows.shape[1]).index_copy_(0, self._places, rows)
        return rows.view(sentences, width, heads, head_size).transpose(1, 2)

    def flattened(self, grouped: Tensor) -> Tensor:
        """The inverse of `by_sentence`."""
        sentences, width = self._shape
        rows = (grouped if width == 1 else grouped.transpose(1, 2)).reshape(sentences * width, -1)
        return rows if self._places is None else rows.index_select(0, self._places)


@dataclass(slots=True)
class Cache:
    rows: Rows
    #: The projection of the encoder's states, with a row for each sentence
    memory: KeysAndValues | None = None
    #: Self-attention's keys and values, or a recurrent layer's state. Its rows are still those of the step before:
    #: they are reordered only when it is next read, which has to copy it anyway.
    past: Tensor | None = None

    def extend(self, newest: Tensor) -> KeysAndValues:
        """Add one position, and return all. `newest` is (rows, key heads and then value heads, 1, head size)."""
        past, (rows, both, _, size) = self.past, newest.shape
        positions = 1 if past is None else past.shape[0] + 1
        self.past = longer = newest.new_empty((positions, rows, both, 1, size))
        if past is not None:
            torch.index_select(past, 1, self.rows.parents, out=longer[:-1])
        longer[-1] = newest
        # The keys and the values are its two halves, with the positions moved to the third axis.
        shape, strides = (rows, both // 2, positions, size), (both * size, size, rows * both * size, 1)
        return longer.as_strided(shape, strides), longer.as_strided(shape, strides, both // 2 * size)

    def recurrent_state(self) -> Tensor | None:
        return None if self.past is None else self.past.index_select(0, self.rows.parents)


def padding_bias(is_padding: Tensor, dtype: torch.dtype) -> Tensor:
    """From (rows, positions) to the (rows, 1, 1, positions) term that hides padding from attention."""
    return torch.zeros_like(is_padding, dtype=dtype).masked_fill(is_padding, float("-inf"))[:, None, None, :]


def packing_bias(query_positions: Tensor, key_positions: Tensor, dtype: torch.dtype) -> Tensor:
    """The (rows, 1, queries, keys) term that keeps the sentences of a packed row apart. Each begins at position 0."""
    queries, keys = ((positions == 0).cumsum(1) for positions in (query_positions, key_positions))
    is_other = (queries[:, :, None] != keys[:, None, :])[:, None]
    return torch.zeros_like(is_other, dtype=dtype).masked_fill_(is_other, float("-inf"))


def rotary_angles(states: Tensor, head_size: int, position: int | None = None) -> Tensor:
    """The cosines and signed sines of rotary positions (Su et al., 2021), as (2, positions, head size).

    They are for all the positions of `states`, or for the one that is given.
    """
    first, end = (0, states.size(1)) if position is None else (position, position + 1)
    frequencies = 10000 ** -(torch.arange(0, head_size, 2, device=states.device) / head_size)
    angles = torch.arange(first, end, device=states.device)[:, None] * frequencies
    return torch.stack((angles.cos().repeat(1, 2), torch.cat((-angles.sin(), angles.sin()), 1))).to(states.dtype)


def causal_bias(queries: Tensor) -> Tensor:
    return queries.new_full((queries.size(2), queries.size(2)), float("-inf")).triu(1)


def training_attention_on_cpu(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    bias: Tensor | None,
    scale: float,
    dropout: Callable[[Tensor], Tensor],
    has_long_rows: bool = False,
) -> Tensor:
    """The fused CPU kernel has no dropout, and in bfloat16 its backward pass takes as long as all else."""
    # Keys come first, since a softmax along a last axis shorter than a vector register is ten times slower.
    # Left to itself, the product would copy the queries after transposing them, which is slow too.
    scores = keys @ queries.contiguous().mT
    scores = scores * scale if bias is None else torch.add(bias.mT.to(scores.dtype).contiguous(), scores, alpha=scale)
    if has_long_rows or scores.dtype != torch.bfloat16:
        return dropout(scores.softmax(2)).mT @ values
    # A register holds 32 of these, more than a sentence has queries. Filling it with the batch repays two copies.
    return dropout(scores.permute(2, 0, 1, 3).softmax(0).permute(1, 2, 0, 3).contiguous()).mT @ values


class _Attention(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float, key_value_heads: int | None) -> None:
        """With fewer `key_value_heads`, neighboring heads share keys and values (Ainslie et al., 2023)."""
        super().__init__()
        self.heads = heads
        self.key_value_heads = key_value_heads or heads
        self.head_size = size // heads
        self.dropout = Dropout(dropout)
        self.output = nn.Linear(size, size, bias=False)

    def _split_heads(self, projected: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """From (rows, positions, size) to a (rows, heads, positions, head size) tensor for each count of heads."""
        heads = projected.unflatten(2, (-1, self.head_size))
        return [part.transpose(1, 2) for part in (heads.split_with_sizes(counts, 2) if len(counts) > 1 else [heads])]

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, causal: bool) -> Tensor:
        group = self.heads // self.key_value_heads
        if not self.training:
            return nn.functional.scaled_dot_product_attention(
                queries, keys, values, bias, is_causal=causal, enable_gqa=group > 1
            )
        if group > 1:
            # Not every fused kernel on a GPU takes groups, and the one that is left needs far more memory.
            keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        if not queries.is_cpu:
            return nn.functional.scaled_dot_product_attention(queries, keys, values, bias, self.dropout.p, causal)
        bias = causal_bias(queries) if causal else bias
        return training_attention_on_cpu(queries, keys, values, bias, self.head_size**-0.5, self.dropout)


class SelfAttention(_Attention):
    def __init__(self, size: int, heads: int, dropout: float, key_value_heads: int | None = None) -> None:
        super().__init__(size, heads, dropout, key_value_heads)
        self._counts = heads, self.key_value_heads, self.key_value_heads
        self.query_key_value = nn.Linear(size, sum(self._counts) * self.head_size, bias=False)

    def forward(
        self,
        states: Tensor,
        bias: Tensor | None = None,
        causal: bool = False,
        angles: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """`angles` come from `rotary_angles`."""
        projected = self.query_key_value(states)
        if cache is None:
            queries, keys, values = self._split_heads(projected, self._counts)
            if angles is not None:
                queries, keys = self._rotated(queries, angles), self._rotated(keys, angles)
            context = self._attend(queries, keys, values, bias, causal).transpose(1, 2).flatten(2)
        else:
            # Keys and values stay side by side, so that one copy puts both into the cache.
            heads = projected.view(projected.shape[0], -1, 1, self.head_size)
            queries, newest = heads.split_with_sizes((self.heads, 2 * self.key_value_heads), 1)
            if angles is not None:
                keys, values = newest.chunk(2, 1)
                queries, newest = self._rotated(queries, angles), torch.cat((self._rotated(keys, angles), values), 1)
            context = self._attend(queries, *cache.extend(newest), None, False).flatten(1)
        output: Tensor = self.output(context)
        return output

    def _rotated(self, heads: Tensor, angles: Tensor) -> Tensor:
        """The first half of a head is paired with the second."""
        return heads * angles[0] + heads.roll(self.head_size // 2, 3) * angles[1]


class CrossAttention(_Attention):
    def __init__(
        self, size: int, memory_size: int, heads: int, dropout: float, key_value_heads: int | None = None
    ) -> None:
        super().__init__(size, heads, dropout, key_value_heads)
        self.query = nn.Linear(size, size, bias=False)
        self.key_value = nn.Linear(memory_size, 2 * self.key_value_heads * self.head_size, bias=False)

    def project(self, memory: Tensor) -> KeysAndValues:
        keys, values = self._split_heads(self.key_value(memory), (self.key_value_heads, self.key_value_heads))
        return keys, values

    def forward(self, states: Tensor, memory: Tensor, bias: Tensor | None, cache: Cache | None = None) -> Tensor:
        """A cache holds the memory's projection, so with one `memory` is not read."""
        if cache is None or cache.memory is None:
            keys, values = self.project(memory)
            (queries,) = self._split_heads(self.query(states), (self.heads,))
            context = self._attend(queries, keys, values, bias, False).transpose(1, 2).flatten(2)
        else:
            # A sentence's hypotheses attend as if they were its positions, so its memory is kept only once.
            queries = cache.rows.by_sentence(self.query(states), self.heads, self.head_size)
            context = cache.rows.flattened(self._attend(queries, *cache.memory, bias, False))
        output: Tensor = self.output(context)
        return output
