"""Contrastive preference optimization, CPO (Xu et al., 2024)."""

import torch
from torch import Tensor, nn

from sockeye_like.core.protocols import Loss


def cpo_loss(chosen: Tensor, rejected: Tensor, has_rejected: Tensor, beta: float, tokens_a_pair: Tensor) -> Loss:
    """From the log-probabilities of each pair's two targets. The result lacks its count of tokens.

    CPO adds a mean over the pairs to a mean over the chosen tokens. The trainer divides only by the tokens, so each
    pair weighs as much as the `tokens_a_pair` of its whole batch, however workers and passes share that out.
    """
    margins = (chosen - rejected) * has_rejected
    preference, nll = -nn.functional.logsigmoid(beta * margins).sum() * tokens_a_pair, -chosen.sum()
    # A tie counts as half.
    preferred = (torch.sign(margins.detach()) + 1).sum() / 2 * tokens_a_pair
    return Loss(nll + preference, 0, nll.detach(), parts={"preference": preference.detach(), "preferred": preferred})
