"""The update rule, and clipping."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.config.optimization import OptimizerOptions
from sockeye_like.training.optim.muon import MuonWithAdamW, hidden_matrices


def build_optimizer(model: nn.Module, options: OptimizerOptions) -> torch.optim.Optimizer:
    """The rate is set before each step."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if options.optimizer == "sgd":
        return torch.optim.SGD(parameters, momentum=options.momentum, weight_decay=options.weight_decay)
    settings: dict[str, Any] = {
        "betas": options.optimizer_betas,
        "eps": options.optimizer_eps,
        "weight_decay": options.weight_decay,
        "fused": True,
    }
    # With all hidden matrices frozen, Muon's share of the work is none.
    if options.optimizer == "muon" and (matrices := hidden_matrices(model)):
        taken = set(matrices)
        others = [parameter for parameter in parameters if parameter not in taken]
        return MuonWithAdamW(matrices, torch.optim.AdamW([{"params": others}], **settings), options.muon_momentum)
    return (torch.optim.Adam if options.optimizer == "adam" else torch.optim.AdamW)(parameters, **settings)


def clip_gradients(parameters: Sequence[Tensor], options: OptimizerOptions) -> Tensor:
    """Returns their norm before clipping."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(gradients, options.gradient_norm_order)
    threshold = options.gradient_clipping_threshold
    if threshold > 0 and options.gradient_clipping_type == "norm":
        nn.utils.clip_grads_with_norm_(parameters, threshold, norm)
    if threshold > 0 and options.gradient_clipping_type == "abs":
        nn.utils.clip_grad_value_(parameters, threshold)
    return norm
