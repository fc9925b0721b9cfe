"""The text-to-text model."""

from dataclasses import dataclass

from torch import Tensor, nn

from sockeye_like.config.model import ModelOptions
from sockeye_like.models.transformer import DECODER, ENCODER, Decoder, Encoder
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
        memory, bias = self.encode(source)
        return (self.decoder(self.target_embedding(target), memory, bias),)

    def encode(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's states, and the bias that hides their padding from attention."""
        embedded = self.source_embedding(source)
        bias = padding_bias(source[:, :, 0] == 0, embedded.dtype)
        return self.encoder(embedded, bias)[-1], bias
