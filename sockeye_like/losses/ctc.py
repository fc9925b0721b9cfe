"""Connectionist temporal classification, with class 0 as the blank."""

from typing import Any

from torch import Tensor, nn

from sockeye_like.device import cuda


def ctc_loss(logits: Tensor, lengths: Tensor, labels: Tensor, label_counts: Tensor) -> Tensor:
    """The sum over the rows. One whose frames cannot hold its labels costs infinity, and is never passed off as 0.

    torch reads `lengths` and `label_counts` on the host, so give them on the CPU.
    """
    device = cuda.device_for_ctc(logits.device)
    # torch's gradient is right only through a log-softmax.
    log_probabilities = logits.float().log_softmax(2).transpose(0, 1)
    # As tensors, the lengths would take another overload while operations are counted.
    given: tuple[Any, Any, Any, Any] = (
        log_probabilities.to(device),
        labels.to(device),
        lengths.tolist(),
        label_counts.tolist(),
    )
    return nn.functional.ctc_loss(*given, reduction="sum").to(logits.device)


def consistency_loss(logits: Tensor, is_real: Tensor) -> Tensor:
    """The consistency loss of CR-CTC (Yao et al., 2025). The two halves of the rows are views of the same recordings.

    It is the mean of their two KL divergences, summed over the real frames. Each view is the other's fixed target.
    """
    log_probabilities = logits.float().log_softmax(2)
    targets = log_probabilities.detach().roll(len(logits) // 2, 0)
    return (targets.exp() * (targets - log_probabilities)).sum(2).where(is_real, 0).sum() / 2
