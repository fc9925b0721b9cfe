"""The loss of neural vocabulary selection."""

from torch import Tensor, nn


def bag_of_words_loss(logits: Tensor, rows: Tensor, labels: Tensor, positive_weight: float) -> Tensor:
    """Weighted binary cross-entropy, as a mean over the (sentences, vocabulary) logits.

    `rows` has the sentence of each label. All the tokens that occur weigh `positive_weight` times as much as all that
    do not.
    """
    logits = logits.float()
    bag = logits.new_zeros(logits.numel()).index_fill_(0, rows * logits.size(1) + labels, 1).view_as(logits)
    positives = bag.sum()
    negatives = bag.numel() - positives
    weight = positive_weight * negatives / positives
    total = nn.functional.binary_cross_entropy_with_logits(logits, bag, pos_weight=weight, reduction="sum")
    return total / ((1 + positive_weight) * negatives).clamp(min=1)
