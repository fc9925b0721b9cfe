"""Connectionist temporal classification, with class 0 as the blank."""

from torch import Tensor, nn


def ctc_loss(logits: Tensor, lengths: Tensor, labels: Tensor, label_counts: Tensor) -> Tensor:
    """The sum over the rows. One whose frames cannot hold its labels costs infinity, and is never passed off as 0."""
    # torch's gradient is right only through a log-softmax.
    log_probabilities = logits.float().log_softmax(2).transpose(0, 1)
    return nn.functional.ctc_loss(log_probabilities, labels, lengths, label_counts, reduction="sum")
