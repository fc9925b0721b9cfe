"""The text-to-text model, and without its encoder the language model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from sockeye_like.families.text.model import Decoding, beside_steps
from sockeye_like.nn.attention import packing_bias, padding_bias
from sockeye_like.nn.embedding import Factor, TokenEmbedding
from sockeye_like.nn.options import ModelOptions
from sockeye_like.nn.recurrent import RecurrentEncoder
from sockeye_like.nn.transformer import DECODER, ENCODER, CachedDecoder, Decoder, Encoder


class LengthPredictor(nn.Module):
    def __init__(self, size: int, layers: int) -> None:
        super().__init__()
        hidden = [module for _ in range(layers - 1) for module in (nn.Linear(size, size), nn.Tanh())]
        self.layers = nn.Sequential(*hidden, nn.Linear(size, 1), nn.Softplus())

    def forward(self, states: Tensor, padding_bias: Tensor) -> Tensor:
        """For each row, the ratio of the target's length to the source's. Both count their end symbols."""
        is_real = padding_bias[:, 0, 0, :, None] == 0
        ratios: Tensor = self.layers((states * is_real).sum(1) / is_real.sum(1))
        return ratios[:, 0]


class VocabularySelection(nn.Module):
    def __init__(self, kind: str, size: int, vocabulary_size: int) -> None:
        """`kind` is logit_max, for each token's largest logit over the source, or eos, for its logit at the end."""
        super().__init__()
        self.kind = kind
        self.trains_encoder = True
        self.projection = nn.Linear(size, vocabulary_size)

    def forward(self, states: Tensor, padding_bias: Tensor) -> Tensor:
        """Returns logits of shape (rows, vocabulary)."""
        states, is_real = states if self.trains_encoder else states.detach(), padding_bias[:, 0, 0, :, None] == 0
        if self.kind == "eos":
            is_last = is_real.cumsum(1) == is_real.sum(1, keepdim=True)
            logits: Tensor = self.projection((states * (is_last & is_real)).sum(1))
            return logits
        # Padding repeats the first position, which leaves each maximum as it is.
        return torch.max(self.projection(states.where(is_real, states[:, :1])), 1).values


@dataclass(frozen=True)
class LengthTask:
    kind: str
    layers: int


@dataclass(frozen=True)
class Prepending:
    """A source may begin with text that is not to be translated."""

    #: The token that ends it
    tag: str
    #: Whether only the encoder sees it
    is_hidden: bool


@dataclass(frozen=True)
class ModelShape:
    options: ModelOptions
    vocabulary_sizes: tuple[int, int]
    #: In tokens, not counting the start or end symbol. A language model's source has 0.
    max_lengths: tuple[int, int]
    #: For each side, the factors other than the words
    factors: Sequence[Sequence[Factor]] = ((), ())
    #: The tokens that start the decoder in place of the start symbol, if any do
    tags: Sequence[str] = ()
    #: What the source is padded with. Target padding comes last in a row, where no real token can see it.
    pad_id: int = 0
    #: The kind of its neural vocabulary selection, if it has one
    selection: str | None = None
    length_task: LengthTask | None = None
    prepending: Prepending | None = None
    #: The id of the tag that ends prepended text
    prepending_id: int | None = None
    #: Past the end of a position table, its last row is repeated.
    capacity: ClassVar[None] = None

    @property
    def has_source(self) -> bool:
        return self.max_lengths[ENCODER] > 0

    @property
    def can_pack(self) -> bool:
        """Whether a mask for attention is all that it takes to keep the sentences of a row apart."""
        is_recurrent = self.options.decoder != "transformer" or (self.has_source and self.options.encoder == "rnn")
        return not (
            is_recurrent or self.selection or self.length_task or (self.prepending and self.prepending.is_hidden)
        )


class SelectingDecoding:
    """The `Decoding` of a model with vocabulary selection."""

    def __init__(self, decoding: Decoding, selection_logits: Callable[[], Tensor]) -> None:
        self.step, self.select = decoding.step, decoding.select
        #: (sentences, vocabulary)
        self.selection_logits = selection_logits


class EncoderDecoder(nn.Module):
    """A `TextModel`. The forward pass ends at the hidden states: the loss and the search apply `output`."""

    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.shape, options, sizes = shape, shape.options, shape.options.transformer_model_size

        def embedding(side: int) -> TokenEmbedding:
            return TokenEmbedding(
                shape.vocabulary_sizes[side], sizes[side], options.embed_dropout[side], shape.factors[side]
            )

        self.source_embedding = embedding(ENCODER) if shape.has_source else None
        self.target_embedding = embedding(DECODER)
        self.encoder: Encoder | RecurrentEncoder | None = None
        if shape.has_source:
            is_recurrent = options.encoder == "rnn"
            self.encoder = (
                RecurrentEncoder(options) if is_recurrent else Encoder(options, shape.max_lengths[ENCODER] + 1)
            )
        self.decoder = Decoder(options, shape.max_lengths[DECODER] + 1, attends=shape.has_source)
        self.output = nn.Linear(sizes[DECODER], shape.vocabulary_sizes[DECODER])
        for number, factor in enumerate(shape.factors[DECODER]):
            self.add_module(f"factor_output_{number}", nn.Linear(sizes[DECODER], factor.vocabulary_size))
        self.selection = None
        if shape.selection:
            self.selection = VocabularySelection(shape.selection, sizes[ENCODER], shape.vocabulary_sizes[DECODER])
        self.length_predictor = LengthPredictor(sizes[ENCODER], shape.length_task.layers) if shape.length_task else None
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        if options.ties_output:
            self.target_embedding.weight = self.output.weight  # type: ignore[assignment]
        if options.ties_embeddings and self.source_embedding:
            self.source_embedding.weight = self.target_embedding.weight

    @property
    def factor_outputs(self) -> list[nn.Linear]:
        return [getattr(self, f"factor_output_{number}") for number in range(len(self.shape.factors[DECODER]))]

    @property
    def output_layers(self) -> list[nn.Linear]:
        return [self.output, *self.factor_outputs, *([self.selection.projection] if self.selection else [])]

    def forward(self, source: Tensor, target: Tensor, *packed: Tensor) -> tuple[Tensor, ...]:
        """In training, the logits of vocabulary selection follow the hidden states. Length ratios come last.

        For rows of several sentences, `packed` has the positions of each side's tokens in their sentences.
        """
        embedded, encoded = self.target_embedding(target), self.encode(source, *packed[:1])
        if packed:
            states, bias = encoded
            bias = bias + packing_bias(packed[1], packed[0], bias.dtype) if self.encoder else bias
            return (self.decoder(embedded, states, bias, packed=packed[1]),)
        heads = self.selection if self.training else None, self.length_predictor
        return self.decoder(embedded, *self._memory(source, *encoded)), *(head(*encoded) for head in heads if head)

    def cached_decoder(self) -> Callable[[Tensor], Decoding]:
        decoder = CachedDecoder(self.target_embedding, self.decoder)

        def start(source: Tensor) -> Decoding:
            encoded = self.encode(source)
            decoding = decoder.start(*self._memory(source, *encoded))
            if self.selection:
                return SelectingDecoding(decoding, functools.partial(self.selection, *encoded))
            return decoding

        return start

    def trained_and_decoded_states(self) -> list[tuple[Tensor, Tensor]]:
        """An example in both ways, to check a modified model by."""
        source, target = (torch.randint(1, 4, (2, 5, 1 + len(factors))) for factors in self.shape.factors)
        return [beside_steps(self(source, target)[0], self.cached_decoder()(source), target)]

    def encode(self, source: Tensor, packed: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The encoder's states, and the bias that hides their padding from attention."""
        if self.source_embedding is None or self.encoder is None:
            return source, source
        embedded, is_padding = self.source_embedding(source), source[:, :, 0] == self.shape.pad_id
        bias = padding_bias(is_padding, embedded.dtype)
        if isinstance(self.encoder, RecurrentEncoder):
            return self.encoder(embedded * self.encoder.size**0.5, ~is_padding)[-1], bias
        return self.encoder(embedded, bias, packed)[-1], bias

    def _memory(self, source: Tensor, states: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """What the decoder attends to."""
        if not (self.shape.prepending and self.shape.prepending.is_hidden) or self.shape.prepending_id is None:
            return states, bias
        is_tag = (source[:, :, 0] == self.shape.prepending_id).long()
        is_prepended = (is_tag.cumsum(1) == is_tag) & (is_tag.sum(1, keepdim=True) > 0)
        return states, bias + padding_bias(is_prepended, bias.dtype)
