"""Speech models: an encoder, and on it CTC, an attention decoder or a transducer. Class 0 is the blank."""

from dataclasses import dataclass

from torch import Tensor, nn

from sockeye_like.config.speech import RecognizerOptions
from sockeye_like.models.conformer import Conformer
from sockeye_like.models.predictor import Predictor
from sockeye_like.models.recurrent import RecurrentEncoder
from sockeye_like.models.transformer import DECODER, ENCODER, Decoder, Encoder
from sockeye_like.nn.attention import padding_bias
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.nn.front_end import FrontEnd, is_real
from sockeye_like.nn.subsampling import Subsampling


@dataclass(frozen=True)
class RecognizerShape:
    options: RecognizerOptions
    bins: int
    classes: int
    #: The rows of the tables of positions: of encoder frames, and of labels
    positions: tuple[int, int]


class _Transformer(Encoder):
    def forward(self, states: Tensor, real: Tensor) -> Tensor:
        # Positions scales its input up, as suits embeddings.
        return super().forward(states / self.positions.scale, padding_bias(~real, states.dtype))


class Recognizer(nn.Module):
    """A CTC model, and the base of the others.

    The forward pass takes the front end's output, and ends at hidden states: losses and searches apply the rest.
    """

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__()
        options, size = shape.options, shape.options.transformer_model_size[ENCODER]
        self.front_end = FrontEnd(shape.bins, options.feature_normalization, options.deltas, options.stack_frames)
        self.subsampling = Subsampling(self.front_end.size, options.subsampling, options.subsampling_channels, size)
        self.encoder = _encoder(shape)
        self.ctc = nn.Linear(size, shape.classes) if options.has_ctc else None

    def forward(self, features: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        states, lengths = self.encode(features, lengths)
        return states, lengths, *self.read_labels(states, lengths, *target)

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        states, lengths = self.subsampling(features, lengths)
        return self.encoder(states, is_real(lengths, states.size(1))), lengths

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        """The further outputs of a model that is given the start symbol and the labels."""
        return ()


class AttentionRecognizer(Recognizer):
    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        options, size = shape.options, shape.options.transformer_model_size[DECODER]
        self.target_embedding = TokenEmbedding(shape.classes, size, options.embed_dropout[DECODER])
        self.decoder = Decoder(options, shape.positions[DECODER])
        self.output = nn.Linear(size, shape.classes)

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        return (self.decoder(self.target_embedding(*target), states, self.memory_bias(states, lengths)),)

    def memory_bias(self, states: Tensor, lengths: Tensor) -> Tensor:
        return padding_bias(~is_real(lengths, states.size(1)), states.dtype)


class Transducer(Recognizer):
    """Its logits are ``output(tanh(projection(encoder state) + predictor state))``."""

    def __init__(self, shape: RecognizerShape) -> None:
        super().__init__(shape)
        options, size = shape.options, shape.options.transformer_model_size[DECODER]
        dropouts = options.embed_dropout[DECODER], options.transformer_dropout_prepost[DECODER]
        self.predictor = Predictor(
            shape.classes, size, options.num_layers[DECODER], options.predictor_context, dropouts
        )
        self.projection = nn.Linear(options.transformer_model_size[ENCODER], size)
        self.output = nn.Linear(size, shape.classes)

    def read_labels(self, states: Tensor, lengths: Tensor, *target: Tensor) -> tuple[Tensor, ...]:
        return self.projection(states), self.predictor(*target)


def build_recognizer(shape: RecognizerShape) -> Recognizer:
    kinds = {"ctc": Recognizer, "attention": AttentionRecognizer, "transducer": Transducer}
    return kinds[shape.options.objective](shape)


def _encoder(shape: RecognizerShape) -> nn.Module:
    options = shape.options
    if options.encoder == "conformer":
        return Conformer(options)
    if options.encoder == "transformer":
        return _Transformer(options, shape.positions[ENCODER])
    size, layers = options.transformer_model_size[ENCODER], options.num_layers[ENCODER]
    return RecurrentEncoder(size, layers, options.encoder == "blstm", options.transformer_dropout_prepost[ENCODER])
