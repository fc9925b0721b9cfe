"""Dropout. On a CPU, drawing a mask costs more than most layers, so masks are cut from one long random one."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

#: A mask starts at one of so many places. Its elements are independent, and it takes no further memory.
_STARTS = 2**20


@functools.lru_cache(maxsize=16)
def _long_mask(size: int, rate: float, dtype: torch.dtype) -> Tensor:
    draws = torch.rand(size, generator=torch.Generator().manual_seed(size))
    return draws.ge_(rate).div_(1 - rate).to(dtype)


def _keep_mask(like: Tensor, rate: float) -> Tensor:
    start, count = int(torch.randint(_STARTS, ())), like.numel()
    return _long_mask(2 ** (_STARTS + count).bit_length(), rate, like.dtype)[start : start + count].view(like.shape)


def _define(name: str, draw: Callable[[Tensor, float], Tensor]) -> None:
    _library.define(f"{name}(Tensor like, float rate) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,))
    _library.impl(name, draw, "CPU")
    torch.library.register_fake(f"sockeye_like::{name}", lambda like, rate: like.new_empty(like.shape), lib=_library)


# These are custom operators, because a trace cannot record arithmetic on Python sizes.
_library = torch.library.Library("sockeye_like", "FRAGMENT")
_define("keep_mask", _keep_mask)
# Compiled code may overwrite what an operator gives it, so it gets a copy.
_define("copied_keep_mask", lambda like, rate: _keep_mask(like, rate).clone())


def dropout(input: Tensor, rate: float, plus: Tensor | None = None) -> Tensor:
    """`plus` is added to the result, on a CPU in the same pass."""
    if rate:
        if input.is_cpu and rate < 1:
            operators = torch.ops.sockeye_like
            draw = operators.copied_keep_mask if torch.compiler.is_dynamo_compiling() else operators.keep_mask
            mask: Tensor = draw(input.detach(), float(rate))
            return input * mask if plus is None else torch.addcmul(plus, input, mask)
        input = nn.functional.dropout(input, rate)
    return input if plus is None else torch.add(plus, input)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor, plus: Tensor | None = None) -> Tensor:
        return dropout(input, self.p if self.training else 0.0, plus)
