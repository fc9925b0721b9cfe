"""Speech models: an encoder, and on it CTC, an attention decoder or a transducer. Class 0 is the blank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from sockeye_like.audio.features import Features
from sockeye_like.families.speech.options import RecognizerOptions
from sockeye_like.families.text.model import Decoding, beside_steps
from sockeye_like.nn.attention import SelfAttention, padding_bias, rotary_angles
from sockeye_like.nn.dropout import Dropout
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.nn.feed_forward import FeedForward
from sockeye_like.nn.front_end import FrontEnd, Subsampling, is_real, scaled
from sockeye_like.nn.norms import NORMS, MaskedBatchNorm
from sockeye_like.nn.recurrent import RecurrentEncoder
from sockeye_like.nn.transformer import DECODER, ENCODER, CachedDecoder, Decoder, Encoder

#: What a chunked model's features hold before and after the audio
NO_AUDIO = -torch.inf
#: A new Conformer passes the audio through almost unchanged, and a new CTC layer says blank, as it will on most frames.
_BRANCH_GAIN, _BLANK_BIAS = 0.1, 6.0


@dataclass(frozen=True)
class RecognizerShape:
    options: RecognizerOptions
    bins: int
    classes: int
    #: The lengths of the position tables: for encoder frames, and for labels
    positions: tuple[int, int]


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
        if self.ctc is not None:
            nn.init.constant_(self.ctc.bias[:1], _BLANK_BIAS)
        self._reads_labels = options.reads_labels

    def forward(self, features: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        """The encoder's states, their lengths and the states halfway up, and then what `read_labels` gives."""
        layers, lengths = self.encode_layers(features, lengths)
        return layers[-1], lengths, _halfway(layers), *self.read_labels(layers[-1], lengths, *target)

    def arranged(
        self, features: Tensor, lengths: Tensor, kept: Tensor | None = None, jitter: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Takes features as they are stored. `kept` is 0 where SpecAugment hides them."""
        normalized = self.front_end.normalized(features, is_real(lengths, features.size(1)))
        return self.front_end.expanded(normalized if kept is None else normalized * kept, lengths)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        layers, lengths = self.encode_layers(features, lengths)
        return layers[-1], lengths

    def encode_layers(self, features: Tensor, lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        states, lengths = self.subsampling(features, lengths)
        return self.encoder(states, is_real(lengths, states.size(1))), lengths

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        """The further outputs of a model that is given the start symbol and the labels."""
        return ()

    def trained_and_decoded_states(self) -> list[tuple[Tensor, Tensor]]:
        """An example in both ways, to check a modified model by."""
        inputs = self.arranged(torch.randn(2, 64, len(self.front_end.mean)), torch.tensor([64, 48]))
        target = [torch.randint(1, 4, (2, 4, 1))] * self._reads_labels
        (states, _, *others), encoded = self(*inputs, *target), self.encode(*inputs)
        return [(states, encoded[0]), *(self._beside_steps(others[-1], encoded, labels) for labels in target)]

    def _beside_steps(self, whole: Tensor, encoded: tuple[Tensor, Tensor], target: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class ChunkedRecognizer(Recognizer):
    """A CTC model whose encoder sees one window at a time: a chunk and its context, with zeros outside the audio."""

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        self._size, self._stride = shape.options.chunk_frames, shape.options.frames_in_one
        self._left, self._right = shape.options.chunk_left_context, shape.options.chunk_right_context

    def forward(self, features: Tensor, lengths: Tensor, *teacher_layers: Tensor) -> tuple[Tensor, ...]:
        """Given a teacher's upper layers, the last output is the sum of squared differences from them."""
        layers = self.encode_windows(features)
        if not teacher_layers:
            return layers[-1], lengths, _halfway(layers)
        student, teacher = torch.stack(upper_half(layers)).float(), torch.stack(teacher_layers).float()
        differences = (student[:, :, : teacher.size(2)] - teacher) * is_real(lengths, teacher.size(2))[:, :, None]
        return layers[-1], lengths, _halfway(layers), differences.square().sum()

    def arranged(
        self, features: Tensor, lengths: Tensor, kept: Tensor | None = None, jitter: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Returns the windows, and the lengths in encoder frames."""
        size, real = self._size + jitter, is_real(lengths, features.size(1))[:, :, None]
        margins = 0, 0, self._left, -features.size(1) % size + self._right
        padded = nn.functional.pad(features.where(real, NO_AUDIO), margins, value=NO_AUDIO)
        windows = self.windows(padded, size, None if kept is None else nn.functional.pad(kept, margins))
        return windows, (lengths + self._stride - 1) // self._stride

    def windows(self, padded: Tensor, size: int, kept: Tensor | None = None) -> Tensor:
        """Cuts features that begin with a left context into whole (rows, chunks, frames, features) windows.

        Each is normalized on its own, since a stream does not know what is to come.
        """

        def cut(frames: Tensor) -> Tensor:
            return frames.unfold(1, self._left + size + self._right, size).mT.flatten(0, 1)

        windows = cut(padded)
        windows = self.front_end.normalized(windows, windows[:, :, 0] != NO_AUDIO)
        lengths = torch.full((len(windows),), windows.size(1), device=padded.device)
        expanded, _ = self.front_end.expanded(windows if kept is None else windows * cut(kept), lengths)
        return expanded.view(len(padded), -1, *expanded.shape[1:])

    def encode_layers(self, features: Tensor, lengths: Tensor) -> tuple[list[Tensor], Tensor]:
        return self.encode_windows(features), lengths

    def encode_windows(self, windows: Tensor) -> list[Tensor]:
        """Each layer's output for the chunks alone, joined to (rows, frames, size)."""
        flat = windows.flatten(0, 1)
        layers, _ = super().encode_layers(flat, torch.ones_like(flat[:, :, 0], dtype=torch.long).sum(1))
        chunk = slice(self._left // self._stride, -(self._right // self._stride) or None)
        return [layer[:, chunk].reshape(windows.size(0), -1, layer.size(2)) for layer in layers]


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
        """A function that starts decoding from the encoder's states and their lengths."""
        decoder = CachedDecoder(self.target_embedding, self.decoder)
        return lambda states, lengths: decoder.start(states, self.memory_bias(states, lengths))

    def _beside_steps(self, whole: Tensor, encoded: tuple[Tensor, Tensor], target: Tensor) -> tuple[Tensor, Tensor]:
        return beside_steps(whole, self.cached_decoder()(*encoded), target)

    def memory_bias(self, states: Tensor, lengths: Tensor) -> Tensor:
        return padding_bias(~is_real(lengths, states.size(1)), states.dtype)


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
        """Gives a state after each of the (rows, positions, factors) tokens: the start symbol and the labels."""
        return self.advance(tokens, None)[0]

    def advance(self, tokens: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor]:
        """As `forward`, but also takes and gives what is remembered of earlier tokens, with the rows first."""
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

    def _beside_steps(self, whole: Tensor, encoded: tuple[Tensor, Tensor], target: Tensor) -> tuple[Tensor, Tensor]:
        first, memory = self.predictor.advance(target[:, :1], None)
        return whole, torch.cat((first, self.predictor.advance(target[:, 1:], memory)[0]), 1)


def build_recognizer(shape: RecognizerShape) -> Recognizer:
    only_ctc = ChunkedRecognizer if shape.options.chunk_frames else Recognizer
    return {"attention": AttentionRecognizer, "transducer": Transducer}.get(shape.options.objective, only_ctc)(shape)


def padded_features(recordings: Sequence[Features]) -> tuple[Tensor, Tensor]:
    lengths = [len(recording) for recording in recordings]
    features = np.zeros((len(recordings), max(lengths), recordings[0].shape[1]), np.float32)
    for row, recording in zip(features, recordings, strict=True):
        row[: len(recording)] = recording
    return torch.from_numpy(features), torch.tensor(lengths)


def upper_half(layers: list[Tensor]) -> list[Tensor]:
    return layers[len(layers) // 2 :]


def _halfway(layers: list[Tensor]) -> Tensor:
    return layers[(len(layers) - 1) // 2]


def _encoder(shape: RecognizerShape) -> nn.Module:
    options = shape.options
    if options.model.encoder == "conformer":
        return _Conformer(options)
    if options.model.encoder == "transformer":
        return _Transformer(options.model, shape.positions[ENCODER])
    return RecurrentEncoder(options.model)


class _Transformer(Encoder):
    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:  # type: ignore[override]
        # Positions scales its input up, as suits embeddings.
        return super().forward(states / self.positions.scale, padding_bias(~real, states.dtype))


class _Convolution(nn.Module):
    def __init__(self, size: int, kernel_size: int, norm: str) -> None:
        super().__init__()
        self.expand = nn.Linear(size, 2 * size)
        self.depthwise = nn.Conv2d(size, size, (kernel_size, 1), padding=(kernel_size // 2, 0), groups=size)
        self.norm = MaskedBatchNorm(size) if norm == "batch" else nn.LayerNorm(size)
        self.contract = nn.Linear(size, size)

    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        gated = nn.functional.glu(self.expand(states)) * real
        # As an image of one column with its channels last, the states need no copy. As one row they would need none
        # either, but oneDNN never returns from some wide kernels in bfloat16.
        mixed = self.depthwise(gated.unsqueeze(2).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(2)
        mixed = self.norm(mixed, real) if isinstance(self.norm, MaskedBatchNorm) else self.norm(mixed)
        output: Tensor = self.contract(nn.functional.silu(mixed))
        return output


class _ConformerLayer(nn.Module):
    def __init__(self, options: RecognizerOptions) -> None:
        super().__init__()
        model = options.model
        size, inner_size = model.transformer_model_size[ENCODER], model.transformer_feed_forward_num_hidden[ENCODER]
        self.first, self.second = (
            FeedForward(size, inner_size, "swish1", False, model.transformer_dropout_act[ENCODER]) for _ in range(2)
        )
        self.attention = SelfAttention(
            size,
            model.transformer_attention_heads[ENCODER],
            model.transformer_dropout_attention[ENCODER],
            model.transformer_key_value_heads[ENCODER],
        )
        self.convolution = _Convolution(size, options.conformer_kernel_size, options.conformer_norm)
        self.before_first, self.before_attention, self.before_convolution, self.before_second, self.final = (
            NORMS[model.transformer_norm](size, 1e-5) for _ in range(5)
        )
        self.dropout = Dropout(model.transformer_dropout_prepost[ENCODER])
        for last in (self.first.contract, self.attention.output, self.convolution.contract, self.second.contract):
            scaled(last, _BRANCH_GAIN)

    def forward(self, states: Tensor, real: Tensor, bias: Tensor, angles: Tensor) -> Tensor:
        states = self.dropout(self.first(self.before_first(states)) * 0.5, states)
        states = self.dropout(self.attention(self.before_attention(states), bias, angles=angles), states)
        states = self.dropout(self.convolution(self.before_convolution(states), real), states)
        output: Tensor = self.final(self.dropout(self.second(self.before_second(states)) * 0.5, states))
        return output


class _Conformer(nn.Module):
    """The encoder of Gulati et al. (2020), with rotary positions."""

    def __init__(self, options: RecognizerOptions) -> None:
        super().__init__()
        self._head_size = (
            options.model.transformer_model_size[ENCODER] // options.model.transformer_attention_heads[ENCODER]
        )
        self.dropout = Dropout(options.model.transformer_dropout_prepost[ENCODER])
        self.layers = nn.ModuleList(_ConformerLayer(options) for _ in range(options.model.num_layers[ENCODER]))

    def forward(self, states: Tensor, real: Tensor) -> list[Tensor]:
        """Each layer's output."""
        bias, angles = padding_bias(~real, states.dtype), rotary_angles(states, self._head_size)
        mask = real[:, :, None].to(states.dtype)
        outputs = [self.dropout(states)]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], mask, bias, angles))
        return outputs[1:]
