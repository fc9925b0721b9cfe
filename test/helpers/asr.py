"""Tiny native speech models of every shape."""

import torch

from sockeye_like.config.reading import settings_from
from sockeye_like.families.asr.model import RecognizerShape, build_recognizer
from sockeye_like.families.speech.options import RecognizerOptions

MODERN = {"transformer_norm": "rms", "transformer_key_value_heads": 1}

SHAPES = {
    "conformer": {"encoder": "conformer", "deltas": 2, "feature_normalization": "utterance"},
    "batch norm": {"encoder": "conformer", "conformer_norm": "batch", "subsampling": 8, "objective": "attention"},
    "transformer": {"objective": "transducer", "stack_frames": 3, "subsampling": 1},
    "rms, grouped": {"encoder": "conformer", **MODERN},
    "rotary": {"objective": "attention", "transformer_positional_embedding_type": "rotary", **MODERN},
    "one way": {
        "encoder": "rnn",
        "rnn_one_way": True,
        "objective": "transducer",
        "predictor_context": 2,
        "subsampling": 2,
    },
    "rnn": {"encoder": "rnn", "stack_frames": 2, "feature_normalization": "level"},
}


def tiny(name, **settings):
    torch.manual_seed(0)
    sizes = {"num_layers": 2, "transformer_model_size": 8, "transformer_attention_heads": 2, "subsampling_channels": 3}
    options = settings_from(
        RecognizerOptions, sizes | {"transformer_feed_forward_num_hidden": 8} | SHAPES[name] | settings
    )
    return build_recognizer(RecognizerShape(options, 7, 9, (200, 20)))
