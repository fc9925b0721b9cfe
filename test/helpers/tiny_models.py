import torch

from sockeye_like.config.reading import settings_from
from sockeye_like.families.transformer.model import EncoderDecoder, ModelShape
from sockeye_like.nn.options import ModelOptions
from sockeye_like.tokenizers.vocabulary import SpecialIds

VOCABULARY = 12
#: As in Sockeye's vocabularies, and in those that we build
PAD, UNK, BOS, EOS = SPECIAL = SpecialIds(0, 1, 2, 3)

SHAPES = {
    "default": {},
    "post-norm": {"transformer_preprocess": "", "transformer_postprocess": "drn"},
    "gated, learned positions": {
        "transformer_feed_forward_use_glu": True,
        "transformer_activation_type": "gelu:swish1",
        "transformer_positional_embedding_type": "learned",
        "weight_tying_type": "src_trg",
        "embed_dropout": 0.1,
    },
    "ssru with gains": {"decoder": "ssru_transformer", "lhuc": "all"},
    "lstm": {"encoder": "rnn", "decoder": "rnn"},
    "gru": {"encoder": "rnn", "decoder": "rnn", "rnn_cell_type": "gru", "rnn_one_way": True},
    "rotary, rms, grouped": {
        "transformer_positional_embedding_type": "rotary",
        "transformer_norm": "rms",
        "transformer_key_value_heads": "1:2",
    },
    "unequal sides": {
        "num_layers": "1:3",
        "transformer_model_size": "8:24",
        "transformer_attention_heads": "1:3",
        "transformer_preprocess": "nd:",
        "transformer_postprocess": "r:drn",
        "transformer_positional_embedding_type": "none",
        "weight_tying_type": "none",
        "clamp_to_dtype": True,
    },
}


def tiny_model(seed=0, vocabulary=VOCABULARY, **settings):
    base = {
        "num_layers": 2,
        "transformer_model_size": 16,
        "transformer_attention_heads": 4,
        "transformer_feed_forward_num_hidden": 20,
    }
    torch.manual_seed(seed)
    model = EncoderDecoder(ModelShape(settings_from(ModelOptions, base | settings), (vocabulary, vocabulary), (45, 45)))
    for name, parameter in model.named_parameters():
        if ".lhuc." in name:
            parameter.data.normal_()
    return model


def tokens(*lengths, vocabulary=VOCABULARY):
    rows = [torch.randint(4, vocabulary, (length, 1)) for length in lengths]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def next_token(model, source, tokens):
    (hidden,) = model(torch.tensor([[*source, EOS]])[..., None], torch.tensor([[BOS, *tokens]])[..., None])
    return model.output(hidden[0, -1]).softmax(0).detach()


class Adapter(torch.nn.Module):
    """Like a LoRA layer, it shows the weight of the layer that it wraps, which is not all that it computes with."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = torch.nn.Linear(base.in_features, 2, bias=False)
        self.up = torch.nn.Linear(2, base.out_features, bias=False)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, states):
        return self.base(states) + self.up(self.down(states))
