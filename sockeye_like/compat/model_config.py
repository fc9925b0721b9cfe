"""Reading the ``config`` of a model that Sockeye 3.0 or 3.1 wrote."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from sockeye_like.core.errors import UserError

_VERSIONS = ("3.0.", "3.1.")

#: Our settings that are pairs, and the key of each in Sockeye's encoder and decoder
_STACK_KEYS = {
    "num_layers": "num_layers",
    "transformer_model_size": "model_size",
    "transformer_attention_heads": "attention_heads",
    "transformer_feed_forward_num_hidden": "feed_forward_num_hidden",
    "transformer_activation_type": "act_type",
    "transformer_preprocess": "preprocess_sequence",
    "transformer_postprocess": "postprocess_sequence",
    "transformer_dropout_attention": "dropout_attention",
    "transformer_dropout_act": "dropout_act",
    "transformer_dropout_prepost": "dropout_prepost",
}
_FACTOR_KEYS = {
    "vocabulary_size": "vocab_size",
    "size": "num_embed",
    "combine": "combine",
    "is_shared": "share_embedding",
}


class _Loader(yaml.SafeLoader):
    """Sockeye's tags name its classes. Here they become plain dicts and lists."""


def _plain(loader: Any, _: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True)


_Loader.add_multi_constructor("!", _plain)
_Loader.add_multi_constructor("tag:yaml.org,2002:python/tuple", _plain)


def is_sockeyes(config: bytes) -> bool:
    return config.removeprefix(b"\xef\xbb\xbf").startswith(b"!ModelConfig")


def read_sockeye_config(path: Path) -> dict[str, Any]:
    """The content of an equivalent ``config`` of ours, in format 1."""
    version_file = path.with_name("version")
    if version_file.exists() and not (version := version_file.read_text().strip()).startswith(_VERSIONS):
        raise UserError(f"{path.parent} was written by Sockeye {version}. Only models of 3.0 and 3.1 can be read.")
    content = yaml.load(path.read_bytes(), _Loader)
    data, stacks = content["config_data"], (content["config_encoder"], content["config_decoder"])
    embeddings = content["config_embed_source"], content["config_embed_target"]
    settings = {ours: [stack[theirs] for stack in stacks] for ours, theirs in _STACK_KEYS.items()} | {
        "transformer_feed_forward_use_glu": stacks[0].get("use_glu", False),
        "transformer_positional_embedding_type": stacks[0]["positional_embedding_type"],
        "weight_tying_type": content["weight_tying_type"] or "none",
        "embed_dropout": [embedding["dropout"] for embedding in embeddings],
        "decoder": stacks[1].get("decoder_type", "transformer"),
        "lhuc": [name for name, stack in zip(("encoder", "decoder"), stacks, strict=True) if stack.get("use_lhuc")],
    }
    statistics, length = data["data_statistics"], content.get("config_length_task")
    return {
        "format": 1,
        "task": "translation",
        "raw_text": False,
        "vocabulary_sizes": [content["vocab_source_size"], content["vocab_target_size"]],
        "max_seq_len": [stacks[0]["max_seq_len_source"] - 1, stacks[1]["max_seq_len_target"] - 1],
        "length_ratio": {"mean": statistics["length_ratio_mean"], "std": statistics["length_ratio_std"]},
        "factors": [
            [{ours: factor[theirs] for ours, theirs in _FACTOR_KEYS.items()} for factor in side["factor_configs"] or ()]
            for side in embeddings
        ],
        "language_tag": None,
        "tags": [],
        "model": settings,
        "vocabulary_selection": content.get("neural_vocab_selection"),
        # Sockeye does not record which loss the predictor had.
        "length_task": length and {"kind": "ratio", "layers": length["num_layers"]},
        "prepending": _prepending(path, content),
        "training_pairs": statistics["num_sents"],
    }


def with_number_type(config: bytes, name: str) -> bytes:
    """Sockeye builds its model in the type that this file states."""
    return re.sub(rb"(?m)^dtype: \w+", f"dtype: {name}".encode(), config)


def _prepending(path: Path, content: dict[str, Any]) -> dict[str, Any] | None:
    if (tag_id := content["config_data"].get("eop_id", -1)) < 0:
        return None
    try:
        tokens = {index: token for token, index in json.loads(path.with_name("vocab.src.0.json").read_bytes()).items()}
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return {"tag": tokens[tag_id], "is_hidden": content["config_decoder"].get("block_prepended_cross_attention", False)}
