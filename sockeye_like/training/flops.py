"""Counting the floating-point operations of matrix products, convolutions, attention and recurrent layers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from sockeye_like.device.torch_compat import observing_operators
from sockeye_like.training.cut import Pass


class FlopModel:
    """A few counted passes give the operations of any other: for each position, they grow in line with the width."""

    def __init__(self) -> None:
        self._per_position: dict[int, float] = {}

    def is_known_near(self, width: int) -> bool:
        return any(width / 2 <= known <= 2 * width for known in self._per_position)

    @contextlib.contextmanager
    def counting(self, counted: Pass) -> Iterator[None]:
        """Wraps a pass whose result is dropped, since being watched changes how some operators round."""
        counts: list[int] = []
        with observing_operators(lambda name, arguments, result: counts.append(_flops(name, arguments, result))):
            yield
        self._per_position = dict(sorted((self._per_position | {counted.width: sum(counts) / counted.size}).items()))

    def forget(self, failed: Pass) -> None:
        self._per_position.pop(failed.width, None)

    def of(self, passes: Sequence[Pass]) -> float:
        """Dummy passes do not count."""
        if not self._per_position:
            return 0.0
        widths, counts = list(self._per_position), list(self._per_position.values())
        return sum(each.size * float(np.interp(each.width, widths, counts)) for each in passes if not each.is_dummy)


def _product(first: int) -> Callable[[Sequence[Any], Any], int]:
    return lambda arguments, result: int(2 * result.numel() * arguments[first].size(-1))


def _convolution(weight: Tensor, given: Tensor, result: Tensor, is_transposed: bool) -> int:
    return 2 * (given if is_transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(query: Tensor, key: Tensor) -> int:
    return 4 * query.numel() * key.size(-2)


def _recurrence(states: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(states.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


_FORMULAS: dict[str, Callable[[Sequence[Any], Any], int]] = {
    **dict.fromkeys(("mm", "bmm", "_linear_pointwise", "gemm_4bit"), _product(0)),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm"), _product(1)),
    **dict.fromkeys(
        ("convolution", "_convolution"), lambda given, result: _convolution(given[1], given[0], result, given[6])
    ),
    "convolution_backward": lambda given, _: sum(given[10][:2]) * _convolution(given[2], given[1], given[0], given[7]),
    "mkldnn_rnn_layer": lambda given, _: _recurrence(given[0], given[1:3]),
    "mkldnn_rnn_layer_backward": lambda given, _: 2 * _recurrence(given[0], given[1:3]),
    "_cudnn_rnn": lambda given, _: _recurrence(given[0], given[1]),
    "_cudnn_rnn_backward": lambda given, _: 2 * _recurrence(given[0], given[1]),
}


def _flops(name: str, arguments: Sequence[Any], result: Any) -> int:
    if name.startswith("_scaled_dot_product") and "math" not in name:
        return 2 * _attention(*arguments[1:3]) if name.endswith("backward") else _attention(*arguments[:2])
    return _FORMULAS[name](arguments, result) if name in _FORMULAS else 0
