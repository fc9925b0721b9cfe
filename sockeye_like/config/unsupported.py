"""Sockeye's flags that this release refuses, by command."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Unsupported:
    """A flag of Sockeye's that is refused by name. Its default may stand in a file, as in Sockeye's args.yaml."""

    feature: str
    default: Any = None
    aliases: tuple[str, ...] = ()


_TAGS = "prepended tags"
_LENGTH = "length task"
_DEEPSPEED = "DeepSpeed mode; start workers with torchrun, and use --parallel fsdp and --amp"

PREPARE_DATA = {
    "end_of_prepending_tag": Unsupported(_TAGS),
}

TRAIN = PREPARE_DATA | {
    "transformer_block_prepended_cross_attention": Unsupported(_TAGS, False),
    "length_task": Unsupported(_LENGTH),
    "length_task_weight": Unsupported(_LENGTH, 1.0),
    "length_task_layers": Unsupported(_LENGTH, 1),
    "local_rank": Unsupported(_DEEPSPEED, aliases=("--local_rank",)),
    "deepspeed_fp16": Unsupported(_DEEPSPEED, False),
    "deepspeed_bf16": Unsupported(_DEEPSPEED, False),
}

TRANSLATE = {
    "knn_index": Unsupported("kNN decoding"),
    "knn_lambda": Unsupported("kNN decoding", 0.8),
}

# Sockeye's score takes these from train's flags, and ignores them.
_UNUSED = "use for it in score"

SCORE = PREPARE_DATA | {
    "source_vocab": Unsupported(_UNUSED),
    "target_vocab": Unsupported(_UNUSED),
    "source_factor_vocabs": Unsupported(_UNUSED),
    "target_factor_vocabs": Unsupported(_UNUSED),
    "source_factors_use_source_vocab": Unsupported(_UNUSED),
    "target_factors_use_target_vocab": Unsupported(_UNUSED),
    "shared_vocab": Unsupported(_UNUSED, False),
    "num_words": Unsupported(_UNUSED, (0, 0)),
    "word_min_count": Unsupported(_UNUSED, (1, 1)),
    "pad_vocab_to_multiple_of": Unsupported(_UNUSED, 8),
    "update_interval": Unsupported(_UNUSED, 1),
    "softmax_temperature": Unsupported(_UNUSED),
}
