"""The largest value of each setting that sizes something.

They lie far above real use. A slip of the keyboard is then refused at once, and does not end in an overflow or a wait.
"""

from typing import Any

#: For all other numbers: whole ones must fit 64 bits with room to spare, and real ones float32.
_ANY_COUNT, _ANY_NUMBER = 10**18, 1e38
_WITHOUT_LIMIT = ("seed", "gradient_norm_order", "gradient_clipping_threshold", "max_duration")

_NAMES_BY_LIMIT = {
    20: "length_penalty_alpha",
    1000: "frequency_masks time_masks conformer_kernel_size predictor_context max_output_length_num_stds",
    2000: "num_layers",
    4096: "threads loader_workers max_processes transformer_attention_heads transformer_key_value_heads "
    "subsampling_channels",
    10_000: "beam_size nbest_size lora_rank k",
    100_000: "transformer_model_size num_embed source_factors_num_embed target_factors_num_embed "
    "pad_vocab_to_multiple_of max_piece_seconds",
    10**6: "max_seq_len max_output_length transformer_feed_forward_num_hidden update_interval "
    "batch_sentences_multiple_of worker_timeout",
    10**7: "subword_vocab_size",
    10**9: "batch_size batch_frames chunk_size",
}
LIMITS = {name: limit for limit, names in _NAMES_BY_LIMIT.items() for name in names.split()}


def check_limit(name: str, value: Any) -> None:
    """Raises ValueError."""
    for number in value if isinstance(value, tuple) else [value]:
        if isinstance(number, int | float) and name not in _WITHOUT_LIMIT:
            limit = LIMITS.get(name, _ANY_COUNT if isinstance(number, int) else _ANY_NUMBER)
            if number > limit:
                raise ValueError(f"must be at most {limit:,}, not {number:,}")


def limit_sentence(name: str) -> str:
    """For the flag's help."""
    return f" At most {LIMITS[name]:,}." if name in LIMITS else ""
