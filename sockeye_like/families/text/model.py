"""All that the loss and the search know of a text model: hidden states, an output layer and a cached step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn


class TextShape(Protocol):
    """What is known of a model's input and output. Pairs are for the source and the target."""

    @property
    def has_source(self) -> bool: ...

    @property
    def max_lengths(self) -> tuple[int, int]:
        """The lengths, in tokens, of the longest lines that it is meant for."""

    @property
    def capacity(self) -> tuple[int, int] | None:
        """The lengths of the longest lines that it can take at all, if it has such a limit."""

    @property
    def tags(self) -> Sequence[str]: ...

    @property
    def factors(self) -> Sequence[Sequence[object]]: ...

    @property
    def prepending_id(self) -> int | None:
        """The source token that ends a prefix which is not translated."""


class Decoding(Protocol):
    """A batch in the middle of decoding, with its cache. It starts with one row for each sentence."""

    def step(self, tokens: Tensor) -> Tensor:
        """From each row's newest token, (rows,) or with factors (rows, factors), to its hidden state, (rows, size)."""

    def select(self, rows: Sequence[int], widths: Sequence[int]) -> None:
        """After each step: go on with these rows. `widths` counts them for each sentence; one with 0 has ended."""


def beside_steps(whole: Tensor, decoding: Decoding, target: Tensor) -> tuple[Tensor, Tensor]:
    """The states of a forward pass over two rows of `target`, and those of decoding it with a beam that branches."""
    rows = [0, 0, 1]
    states = [decoding.step(target[:, 0])[rows]]
    for position in range(1, target.size(1)):
        decoding.select(rows if position == 1 else [0, 1, 2], [2, 1])
        states.append(decoding.step(target[rows, position]))
    return whole[rows], torch.stack(states, 1)


class TextModel(Protocol):
    """A torch module. Token tensors are (rows, positions, factors), and the model knows its own padding id."""

    @property
    def output(self) -> nn.Module:
        """From hidden states to logits: a linear layer with or without bias, or an adapter around one."""

    @property
    def factor_outputs(self) -> Sequence[nn.Module]:
        """An output layer for each target factor. Most models have none."""

    def __call__(self, source: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """The first output is the hidden state after each target token, (rows, positions, size)."""

    def cached_decoder(self) -> Callable[[Tensor], Decoding]:
        """A function that encodes a source and starts to decode it. It is valid until the weights change.

        Several threads may call it at once. A language model reads only how many rows the source has.
        """

    def parameters(self) -> Iterator[nn.Parameter]: ...


@dataclass(frozen=True)
class PlainShape:
    """The `TextShape` of a model without tags or factors."""

    max_lengths: tuple[int, int]
    capacity: tuple[int, int]
    tags: Sequence[str] = ()
    factors: Sequence[Sequence[Any]] = ((), ())
    prepending_id: None = None

    @property
    def has_source(self) -> bool:
        return self.max_lengths[0] > 0
