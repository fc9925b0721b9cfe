"""Sockeye's commands and flags that this release refuses."""

from dataclasses import dataclass
from typing import Any, NoReturn

from sockeye_like.core.errors import UserError


@dataclass(frozen=True)
class Unsupported:
    """A flag of Sockeye's that is refused by name. Its default may stand in a file, as in Sockeye's args.yaml."""

    feature: str
    default: Any = None
    aliases: tuple[str, ...] = ()


_DEEPSPEED = "DeepSpeed mode; start workers with torchrun, and use --parallel fsdp and --amp"

TRAIN = {
    "local_rank": Unsupported(_DEEPSPEED, aliases=("--local_rank",)),
    "deepspeed_fp16": Unsupported(_DEEPSPEED, False),
    "deepspeed_bf16": Unsupported(_DEEPSPEED, False),
}

TRANSLATE = {
    "knn_index": Unsupported("kNN decoding"),
    "knn_lambda": Unsupported("kNN decoding", 0.8),
}

# Sockeye's vocab and score take these from train's flags, and ignore them.
_UNUSED = "use for it in this command"

VOCAB = {
    "source_vocab": Unsupported(_UNUSED),
    "target_vocab": Unsupported(_UNUSED),
    "source_factor_vocabs": Unsupported(_UNUSED),
    "target_factor_vocabs": Unsupported(_UNUSED),
}

SCORE = VOCAB | {
    "source_factors_use_source_vocab": Unsupported(_UNUSED),
    "target_factors_use_target_vocab": Unsupported(_UNUSED),
    "shared_vocab": Unsupported(_UNUSED, False),
    "num_words": Unsupported(_UNUSED, (0, 0)),
    "word_min_count": Unsupported(_UNUSED, (1, 1)),
    "pad_vocab_to_multiple_of": Unsupported(_UNUSED, 8),
    "update_interval": Unsupported(_UNUSED, 1),
    "softmax_temperature": Unsupported(_UNUSED),
}

_KNN = "kNN decoding. To adapt a model to a domain, use train --finetune or translate --glossary"
_COMMANDS = {"knn": _KNN, "generate_decoder_states": _KNN, "convert_deepspeed": _DEEPSPEED}


def refuse_command(name: str) -> NoReturn:
    raise UserError(f"{name} is not supported: this release has no {_COMMANDS[name]}.")
