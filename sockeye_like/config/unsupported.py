"""Sockeye's flags that this release refuses, by command."""

from sockeye_like.config.options import Unsupported

_FACTORS = "source or target factors"
_SELECTION = "vocabulary selection"
_TAGS = "prepended tags"
_LENGTH = "length task"
_STARTING = "way to start from given parameters"
_FREEZING = "way to freeze parameters"
_DEEPSPEED = "DeepSpeed mode; start workers with torchrun"

PREPARE_DATA = {
    "source_factors": Unsupported(_FACTORS, aliases=("-sf",)),
    "target_factors": Unsupported(_FACTORS, aliases=("-tf",)),
    "source_factors_use_source_vocab": Unsupported(_FACTORS),
    "target_factors_use_target_vocab": Unsupported(_FACTORS),
    "source_factor_vocabs": Unsupported(_FACTORS),
    "target_factor_vocabs": Unsupported(_FACTORS),
    "end_of_prepending_tag": Unsupported(_TAGS),
}

TRAIN = PREPARE_DATA | {
    "validation_source_factors": Unsupported(_FACTORS, aliases=("-vsf",)),
    "validation_target_factors": Unsupported(_FACTORS, aliases=("-vtf",)),
    "source_factors_num_embed": Unsupported(_FACTORS),
    "target_factors_num_embed": Unsupported(_FACTORS),
    "source_factors_combine": Unsupported(_FACTORS, "sum", ("-sfc",)),
    "target_factors_combine": Unsupported(_FACTORS, "sum", ("-tfc",)),
    "source_factors_share_embedding": Unsupported(_FACTORS, False),
    "target_factors_share_embedding": Unsupported(_FACTORS, False),
    "target_factors_weight": Unsupported(_FACTORS, 1.0),
    "params": Unsupported(_STARTING, aliases=("-p",)),
    "allow_missing_params": Unsupported(_STARTING, False),
    "ignore_extra_params": Unsupported(_STARTING, False),
    "fixed_param_strategy": Unsupported(_FREEZING),
    "fixed_param_names": Unsupported(_FREEZING),
    "lhuc": Unsupported("LHUC"),
    "transformer_block_prepended_cross_attention": Unsupported(_TAGS, False),
    "neural_vocab_selection": Unsupported(_SELECTION),
    "neural_vocab_selection_block_loss": Unsupported(_SELECTION, False),
    "bow_task_weight": Unsupported(_SELECTION, 1.0),
    "bow_task_pos_weight": Unsupported(_SELECTION, 10),
    "length_task": Unsupported(_LENGTH),
    "length_task_weight": Unsupported(_LENGTH, 1.0),
    "length_task_layers": Unsupported(_LENGTH, 1),
    "local_rank": Unsupported(_DEEPSPEED, aliases=("--local_rank",)),
    "deepspeed_fp16": Unsupported(_DEEPSPEED, False),
    "deepspeed_bf16": Unsupported(_DEEPSPEED, False),
}

TRANSLATE = {
    "input_factors": Unsupported(_FACTORS, aliases=("-if",)),
    "restrict_lexicon": Unsupported("lexicons"),
    "restrict_lexicon_topk": Unsupported("lexicons"),
    "skip_nvs": Unsupported(_SELECTION, False),
    "nvs_thresh": Unsupported(_SELECTION, 0.5),
    "knn_index": Unsupported("kNN decoding"),
    "knn_lambda": Unsupported("kNN decoding", 0.8),
}

# Sockeye's score takes these from train's flags, and ignores them.
_UNUSED = "use for it in score"

SCORE = PREPARE_DATA | {
    "source_vocab": Unsupported(_UNUSED),
    "target_vocab": Unsupported(_UNUSED),
    "shared_vocab": Unsupported(_UNUSED, False),
    "num_words": Unsupported(_UNUSED, (0, 0)),
    "word_min_count": Unsupported(_UNUSED, (1, 1)),
    "pad_vocab_to_multiple_of": Unsupported(_UNUSED, 8),
    "update_interval": Unsupported(_UNUSED, 1),
    "softmax_temperature": Unsupported(_UNUSED),
}
