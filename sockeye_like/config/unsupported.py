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
    "json_input": Unsupported("JSON input", False),
    "nbest_size": Unsupported("n-best lists", 1),
    "beam_search_stop": Unsupported("choice of stopping rule", "all"),
    "sample": Unsupported("sampling"),
    "seed": Unsupported("sampling"),
    "ensemble_mode": Unsupported("ensembles", "linear"),
    "restrict_lexicon": Unsupported("lexicons"),
    "restrict_lexicon_topk": Unsupported("lexicons"),
    "skip_nvs": Unsupported(_SELECTION, False),
    "nvs_thresh": Unsupported(_SELECTION, 0.5),
    "strip_unknown_words": Unsupported("options for unknown words", False),
    "prevent_unk": Unsupported("options for unknown words", False),
    "output_type": Unsupported("other output types", "translation"),
    "brevity_penalty_type": Unsupported("brevity penalty", "none"),
    "brevity_penalty_weight": Unsupported("brevity penalty", 1.0),
    "brevity_penalty_constant_length_ratio": Unsupported("brevity penalty", 0.0),
    "dtype": Unsupported("decoding in other number types"),
    "clamp_to_dtype": Unsupported("decoding in other number types", False),
    "knn_index": Unsupported("kNN decoding"),
    "knn_lambda": Unsupported("kNN decoding", 0.8),
}
