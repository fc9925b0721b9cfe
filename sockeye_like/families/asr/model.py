"""Speech models: an encoder, and on it CTC, an attention decoder or a transducer. Class 0 is the blank."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from sockeye_like.families.asr.conformer import Conformer
from sockeye_like.families.speech.options import RecognizerOptions
from sockeye_like.families.text.model import Decoding
from sockeye_like.nn.attention import padding_bias
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.nn.front_end import FrontEnd, Subsampling, is_real
from sockeye_like.nn.recurrent import RecurrentEncoder
from sockeye_like.nn.transformer import DECODER, ENCODER, CachedDecoder, Decoder, Encoder


class Predictor(nn.Module):
    """An LSTM over all earlier labels, or a convolution over the last `context` of them."""

    def __init__(self, classes: int, size: int, layers: int, context: int, dropouts: tuple[float, float]) -> None:
        super().__init__()
        self.context = context
        self.embedding = TokenEmbedding(classes, size, dropouts[0])
        nn.init.normal_(self.embedding.weight)
        self.mixer = nn.Conv1d(size, size, context) if context else nn.LSTM(size, size, layers, batch_first=True)
        self.dropout = Dropout(dropouts[1])
        self.projection = nn.Linear(size, size, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        """From the start symbol and the labels, (rows, positions, factors), to a state after each."""
        return self.advance(tokens, None)[0]

    def advance(self, tokens: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """Also takes and gives what is remembered of earlier tokens, with the rows first."""
        embedded = self.embedding(tokens)
        if self.context:
            earlier = embedded.new_zeros(embedded.size(0), self.context - 1, embedded.size(2))
            window = torch.cat((earlier if memory is None else memory, embedded), 1)
            states, memory = self.mixer(window.mT).mT.relu(), window[:, embedded.size(1) :]
        else:
            cells = None if memory is None else memory.permute(1, 2, 0, 3).contiguous().unbind()
            states, cells = self.mixer(embedded, cells)
            memory = torch.stack(cells).permute(2, 0, 1, 3)
        return self.projection(self.dropout(states)), memory


@dataclass(frozen=True)
class RecognizerShape:
    options: RecognizerOptions
    bins: int
    classes: int
    #: The lengths of the position tables: for encoder frames, and for labels
    positions: tuple[int, int]


class _Transformer(Encoder):
    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        # Positions scales its input up, as suits embeddings.
        return super().forward(states / self.positions.scale, padding_bias(~real, states.dtype))


class Recognizer(nn.Module):
    """A CTC model, and the base of the others.

    The forward pass takes what `arranged` gives, and ends at hidden states: losses and searches apply the rest.
    """

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__()
        options, size = shape.options, shape.options.model.transformer_model_size[ENCODER]
        self.front_end = FrontEnd(shape.bins, options.feature_normalization, options.deltas, options.stack_frames)
        self.subsampling = Subsampling(self.front_end.size, options.subsampling, options.subsampling_channels, size)
        self.encoder = _encoder(shape)
        self.ctc = nn.Linear(size, shape.classes) if options.has_ctc else None

    def forward(self, features: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        states, lengths = self.encode(features, lengths)
        return states, lengths, *self.read_labels(states, lengths, *target)

    def arranged(self, normalized: Tensor, lengths: Tensor, jitter: int = 0) -> tuple[Tensor, Tensor]:
        return self.front_end.expanded(normalized, lengths)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        layers, lengths = self.encode_layers(features, lengths)
        return layers[-1], lengths

    def encode_layers(self, features: Tensor, lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        states, lengths = self.subsampling(features, lengths)
        return self.encoder(states, is_real(lengths, states.size(1))), lengths

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        """The further outputs of a model that is given the start symbol and the labels."""
        return ()


class ChunkedRecognizer(Recognizer):
    """A CTC model whose encoder sees one window at a time: a chunk and its context, with zeros outside the audio."""

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        self._size, self._stride = shape.options.chunk_frames, shape.options.frames_in_one
        self._left, self._right = shape.options.chunk_left_context, shape.options.chunk_right_context

    def forward(self, features: Tensor, lengths: Tensor, *teacher_layers: Tensor) -> tuple[Tensor, ...]:
        """Given a teacher's upper layers, the third output is the sum of squared differences from them."""
        layers = self.encode_windows(features)
        if not teacher_layers:
            return layers[-1], lengths
        ours, theirs = torch.stack(upper_half(layers)).float(), torch.stack(teacher_layers).float()
        differences = (ours[:, :, : theirs.size(2)] - theirs) * is_real(lengths, theirs.size(2))[:, :, None]
        return layers[-1], lengths, differences.square().sum()

    def arranged(self, normalized: Tensor, lengths: Tensor, jitter: int = 0) -> tuple[Tensor, Tensor]:
        """Windows, and the lengths in encoder frames."""
        size, features = self._size + jitter, normalized * is_real(lengths, normalized.size(1))[:, :, None]
        padded = nn.functional.pad(features, (0, 0, self._left, -features.size(1) % size + self._right))
        return self.windows(padded, size), (lengths + self._stride - 1) // self._stride

    def windows(self, padded: Tensor, size: int) -> Tensor:
        """(rows, chunks, frames, features): each whole window in features that begin with a left context."""
        windows = padded.unfold(1, self._left + size + self._right, size).mT
        lengths = torch.full((len(windows) * windows.size(1),), windows.size(2), device=padded.device)
        expanded = self.front_end.expanded(windows.flatten(0, 1), lengths)[0]
        return expanded.view(*windows.shape[:2], *expanded.shape[1:])

    def encode_layers(self, features: Tensor, lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        return self.encode_windows(features), lengths

    def encode_windows(self, windows: Tensor) -> list[Tensor]:
        """Each layer's output for the chunks alone, joined to (rows, frames, size)."""
        flat = windows.flatten(0, 1)
        layers, _ = super().encode_layers(flat, torch.ones_like(flat[:, :, 0], dtype=torch.long).sum(1))
        own = slice(self._left // self._stride, -(self._right // self._stride) or None)
        return [layer[:, own].reshape(windows.size(0), -1, layer.size(2)) for layer in layers]


def upper_half(layers: list[Tensor]) -> list[Tensor]:
    return layers[len(layers) // 2 :]


class AttentionRecognizer(Recognizer):
    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        options, size = shape.options, shape.options.model.transformer_model_size[DECODER]
        self.target_embedding = TokenEmbedding(shape.classes, size, options.model.embed_dropout[DECODER])
        self.decoder = Decoder(options.model, shape.positions[DECODER])
        self.output = nn.Linear(size, shape.classes)

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        return (self.decoder(self.target_embedding(*target), states, self.memory_bias(states, lengths)),)

    def cached_decoder(self) -> Callable[[Tensor, Tensor], Decoding]:
        """As a `ServedTextModel`'s, but the function takes the encoder's states and their lengths."""
        decoder = CachedDecoder(self.target_embedding, self.decoder)
        return lambda states, lengths: decoder.start(states, self.memory_bias(states, lengths))

    def memory_bias(self, states: Tensor, lengths: Tensor) -> Tensor:
        return padding_bias(~is_real(lengths, states.size(1)), states.dtype)


class Transducer(Recognizer):
    """Its logits are ``output(tanh(projection(encoder state) + predictor state))``."""

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        options, size = shape.options, shape.options.model.transformer_model_size[DECODER]
        dropouts = options.model.embed_dropout[DECODER], options.model.transformer_dropout_prepost[DECODER]
        self.predictor = Predictor(
            shape.classes, size, options.model.num_layers[DECODER], options.predictor_context, dropouts
        )
        self.projection = nn.Linear(options.model.transformer_model_size[ENCODER], size)
        self.output = nn.Linear(size, shape.classes)

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        return self.projection(states), self.predictor(*target)


def build_recognizer(shape: RecognizerShape) -> Recognizer:
    only_ctc = ChunkedRecognizer if shape.options.chunk_frames else Recognizer
    return {"attention": AttentionRecognizer, "transducer": Transducer}.get(shape.options.objective, only_ctc)(shape)


def _encoder(shape: RecognizerShape) -> nn.Module:
    options = shape.options
    if options.model.encoder == "conformer":
        return Conformer(options)
    if options.model.encoder == "transformer":
        return _Transformer(options.model, shape.positions[ENCODER])
    return RecurrentEncoder(options.model)
