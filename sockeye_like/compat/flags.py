"""Sockeye's commands and flags: those that are refused, and its abbreviations."""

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


_LOGGING = "quiet quiet-secondary-workers no-logfile loglevel log-level loglevel-secondary-workers "
_SOCKEYES_FLAGS = {
    "train": _LOGGING + "source source-factors source-factors-use-source-vocab target-factors "
    "target-factors-use-target-vocab target end-of-prepending-tag prepared-data validation-source "
    "validation-source-factors validation-target validation-target-factors no-bucketing bucket-width "
    "bucket-scaling max-seq-len source-vocab target-vocab source-factor-vocabs target-factor-vocabs "
    "shared-vocab num-words word-min-count pad-vocab-to-multiple-of output overwrite-output params "
    "allow-missing-params ignore-extra-params encoder decoder num-layers transformer-model-size "
    "transformer-attention-heads transformer-feed-forward-num-hidden transformer-feed-forward-use-glu "
    "transformer-activation-type transformer-positional-embedding-type "
    "transformer-block-prepended-cross-attention transformer-preprocess transformer-postprocess lhuc "
    "num-embed source-factors-num-embed target-factors-num-embed source-factors-combine "
    "target-factors-combine source-factors-share-embedding target-factors-share-embedding "
    "weight-tying-type dtype clamp-to-dtype amp apex-amp neural-vocab-selection "
    "neural-vocab-selection-block-loss batch-size batch-type batch-sentences-multiple-of "
    "update-interval label-smoothing label-smoothing-impl length-task length-task-weight "
    "length-task-layers bow-task-weight bow-task-pos-weight target-factors-weight optimized-metric "
    "checkpoint-interval min-samples max-samples min-updates max-updates max-seconds max-checkpoints "
    "max-num-checkpoint-not-improved checkpoint-improvement-threshold min-num-epochs max-num-epochs "
    "embed-dropout transformer-dropout-attention transformer-dropout-act transformer-dropout-prepost "
    "optimizer optimizer-betas optimizer-eps dist initial-learning-rate weight-decay momentum "
    "gradient-clipping-threshold gradient-clipping-type learning-rate-scheduler-type "
    "learning-rate-reduce-factor learning-rate-reduce-num-not-improved learning-rate-warmup "
    "no-reload-on-learning-rate-reduce fixed-param-strategy fixed-param-names local_rank "
    "deepspeed-fp16 deepspeed-bf16 decode-and-evaluate stop-training-on-decoder-failure seed "
    "keep-last-params keep-initializations cache-last-best-params cache-strategy cache-metric dry-run "
    "device-id use-cpu env tf32 config",
    "translate": _LOGGING + "input input-factors json-input output models checkpoints nbest-size beam-size greedy "
    "beam-search-stop batch-size chunk-size sample seed ensemble-mode bucket-width max-input-length "
    "max-output-length-num-stds max-output-length restrict-lexicon restrict-lexicon-topk skip-nvs "
    "nvs-thresh strip-unknown-words prevent-unk output-type length-penalty-alpha length-penalty-beta "
    "brevity-penalty-type brevity-penalty-weight brevity-penalty-constant-length-ratio dtype "
    "clamp-to-dtype device-id use-cpu env tf32 knn-index knn-lambda config",
    "prepare_data": _LOGGING + "source source-factors source-factors-use-source-vocab target-factors "
    "target-factors-use-target-vocab target end-of-prepending-tag source-vocab target-vocab "
    "source-factor-vocabs target-factor-vocabs shared-vocab num-words word-min-count "
    "pad-vocab-to-multiple-of no-bucketing bucket-width bucket-scaling max-seq-len "
    "num-samples-per-shard min-num-shards seed output max-processes config",
    "score": _LOGGING + "source source-factors source-factors-use-source-vocab target-factors "
    "target-factors-use-target-vocab target end-of-prepending-tag source-vocab target-vocab "
    "source-factor-vocabs target-factor-vocabs shared-vocab num-words word-min-count "
    "pad-vocab-to-multiple-of device-id use-cpu env tf32 batch-size batch-type "
    "batch-sentences-multiple-of update-interval model max-seq-len length-penalty-alpha "
    "length-penalty-beta brevity-penalty-type brevity-penalty-weight "
    "brevity-penalty-constant-length-ratio output output-type score-type softmax-temperature dtype "
    "config",
    "average": "metric output strategy",
    "evaluate": _LOGGING + "references hypotheses metrics sentence offset not-strict",
    "lexicon": _LOGGING + "model input output lexicon",
    "vocab": _LOGGING
    + "inputs output max-processes source-vocab target-vocab source-factor-vocabs target-factor-vocabs "
    "shared-vocab num-words word-min-count pad-vocab-to-multiple-of",
    "quantize": _LOGGING + "config model dtype",
    "rerank": "reference hypotheses metric isometric-alpha output output-best output-best-non-blank "
    "output-reference-instead-of-blank return-score",
    "embeddings": "model checkpoint side norm gamma",
}


def spelled_out(word: str, command: str) -> str:
    """Expand `word` if it begins exactly one flag of Sockeye's command. A value after = is kept."""
    name, equals, value = word.partition("=")
    fitting = [known for known in _SOCKEYES_FLAGS.get(command, "").split() if f"--{known}".startswith(name)]
    return f"--{fitting[0]}{equals}{value}" if len(name) > 2 and len(fitting) == 1 else word
