"""A line about a model's size."""

from torch import nn


def parameter_counts(model: nn.Module) -> str:
    def count(*names: str) -> int:
        parts = [part for name, part in model.named_children() if name in names]
        return sum(parameter.numel() for part in parts for parameter in part.parameters())

    total = sum(parameter.numel() for parameter in model.parameters())
    frozen = sum(parameter.numel() for parameter in model.parameters() if not parameter.requires_grad)
    encoder, decoder = count("subsampling", "encoder"), count("decoder", "predictor")
    return (
        f"Parameters: {total:,} total, {encoder:,} encoder, {decoder:,} decoder, "
        f"{total - encoder - decoder:,} embeddings and output layer, {frozen:,} frozen"
    )
