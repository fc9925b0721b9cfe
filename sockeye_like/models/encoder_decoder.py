"""The text-to-text model."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sockeye_like.config.model import ModelOptions
from sockeye_like.models.transformer import DECODER, ENCODER, Decoder, DecoderCache, Encoder
from sockeye_like.nn.attention import padding_bias
from sockeye_like.nn.embedding import TokenEmbedding


@dataclass(frozen=True)
class ModelShape:
    options: ModelOptions
    vocabulary_sizes: tuple[int, int]
    #: In tokens, not counting the start or end symbol
    max_lengths: tuple[int, int]


class EncoderDecoder(nn.Module):
    """Token tensors are (rows, positions, factors), padded with 0.

    The forward pass ends at the hidden states: the loss and the search apply `output` themselves.
    """

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        options, sizes = shape.options, shape.options.transformer_model_size
        self.source_embedding, self.target_embedding = (
            TokenEmbedding(shape.vocabulary_sizes[side], sizes[side], options.embed_dropout[side])
            for side in (ENCODER, DECODER)
        )
        self.encoder = Encoder(options, shape.max_lengths[ENCODER] + 1)
        self.decoder = Decoder(options, shape.max_lengths[DECODER] + 1)
        self.output = nn.Linear(sizes[DECODER], shape.vocabulary_sizes[DECODER])
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        if options.ties_output:
            self.target_embedding.weight = self.output.weight  # type: ignore[assignment]
        if options.ties_embeddings:
            self.source_embedding.weight = self.target_embedding.weight

    def forward(self, source: Tensor, target: Tensor) -> tuple[Tensor]:
        memory, bias = self._encode(source)
        return (self.decoder(self.target_embedding(target), memory, bias),)

    def start(self, source: Tensor) -> DecoderCache:
        return self.decoder.start(*self._encode(source))

    def step(self, tokens: Tensor, cache: DecoderCache) -> Tensor:
        """From the newest token of each row to the next one's log-probabilities."""
        return self.log_probabilities(self.decoder.step(self.target_embedding(tokens[:, None, None])[:, 0], cache))

    def log_probabilities(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.output(hidden)
        return logits.log_softmax(-1, dtype=torch.float32)

    def _encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        embedded = self.source_embedding(source)
        bias = padding_bias(source[:, :, 0] == 0, embedded.dtype)
        return self.encoder(embedded, bias), bias
