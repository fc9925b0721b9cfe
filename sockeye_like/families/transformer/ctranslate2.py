"""Writing a model in CTranslate2's format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.extras import import_ctranslate2
from sockeye_like.families.transformer.model import EncoderDecoder, ModelShape
from sockeye_like.nn.norms import NORM_EPSILON
from sockeye_like.nn.options import ModelOptions
from sockeye_like.nn.transformer import DECODER, ENCODER, DecoderLayer

#: CTranslate2 fails past the end of a position table, where we repeat its last row, so the tables are lengthened.
LEAST_POSITIONS = 1024

_ACTIVATIONS = {"relu": "RELU", "swish1": "SWISH", "gelu": "GELU"}
_NEVER = -1e4


def positions_of(shape: ModelShape) -> int:
    return max(LEAST_POSITIONS, 4 * (max(shape.max_lengths) + 1))


def write_ctranslate2(
    model: EncoderDecoder, tokens: Sequence[Sequence[str]], folder: Path, dtype: str, banned: Sequence[int] = ()
) -> None:
    """`tokens` are those of each side, and `folder` must exist. The model will never emit the `banned` ids."""
    _refuse_what_it_lacks(model.shape)
    specs, options, positions = import_ctranslate2().specs, model.shape.options, positions_of(model.shape)
    stack_specs = [
        kind(
            options.num_layers[side],
            options.transformer_attention_heads[side],
            pre_norm=_is_pre_norm(options, side),
            activation=specs.Activation[_ACTIVATIONS[options.transformer_activation_type[side]]],
            ffn_glu=options.transformer_feed_forward_use_glu,
            **_newer_settings(options, side),
        )
        for side, kind in ((ENCODER, specs.TransformerEncoderSpec), (DECODER, specs.TransformerDecoderSpec))
    ]
    spec = specs.TransformerSpec(*stack_specs)
    _fill_stack(spec.encoder, spec.encoder.embeddings[0], model.encoder, model.source_embedding, positions)
    _fill_stack(spec.decoder, spec.decoder.embeddings, model.decoder, model.target_embedding, positions)
    _fill(spec.decoder.projection, model.output)
    spec.decoder.projection.bias[list(banned)] = _NEVER
    spec.register_source_vocabulary(list(tokens[ENCODER]))
    spec.register_target_vocabulary(list(tokens[DECODER]))
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = NORM_EPSILON
    spec.validate()
    spec.optimize(quantization=dtype)
    spec.save(str(folder))


def _refuse_what_it_lacks(shape: ModelShape) -> None:
    options = shape.options
    features = {
        "--task lm": not shape.has_source,
        f"--encoder {options.encoder}": options.encoder != "transformer",
        f"--decoder {options.decoder}": options.decoder != "transformer",
        "--lhuc": options.lhuc,
        "factors": any(shape.factors),
        "--language-tag": shape.tags,
        "--transformer-block-prepended-cross-attention": shape.prepending and shape.prepending.is_hidden,
    }
    if names := [name for name, is_used in features.items() if is_used]:
        raise UserError(f"A model with {' and '.join(names)} cannot be converted for CTranslate2.")


def _newer_settings(options: ModelOptions, side: int) -> dict[str, Any]:
    """These are passed only where they are in use, since not every CTranslate2 knows them."""
    settings: dict[str, Any] = {}
    if options.transformer_norm == "rms":
        settings["rms_norm"] = True
    if options.transformer_positional_embedding_type == "rotary":
        # 0 means the whole head, whose first half is paired with its second.
        settings.update(rotary_dim=0, rotary_interleave=False)
    if options.transformer_key_value_heads[side] not in (None, options.transformer_attention_heads[side]):
        settings["num_heads_kv"] = options.transformer_key_value_heads[side]
    return settings


def _is_pre_norm(options: ModelOptions, side: int) -> bool:
    before, after = options.transformer_preprocess[side], options.transformer_postprocess[side]
    steps = before.replace("d", ""), after.replace("d", "")
    if steps not in (("n", "r"), ("", "rn")):
        raise UserError(
            f"CTranslate2 cannot express this model's --transformer-preprocess '{before}' with "
            f"--transformer-postprocess '{after}'. It knows only 'n' with 'dr', and '' with 'drn'."
        )
    return steps == ("n", "r")


def _fill_stack(spec: Any, embedding_spec: Any, stack: Any, embedding: Any, positions: int) -> None:
    embedding_spec.weight = _array(embedding.weight)
    # A decoder with rotary positions has no table. An encoder must have one, which then holds zeros.
    if hasattr(spec, "position_encodings"):
        table = stack.positions(torch.zeros(1, positions, embedding.weight.shape[1]))[0]
        spec.position_encodings.encodings = _array(table)
    if stack.final.norm:
        _fill_norm(spec, stack.final.norm)
    for layer_spec, layer in zip(spec.layer, stack.layers, strict=True):
        attention, feed_forward = layer.self_attention, layer.feed_forward
        _fill_norm(layer_spec.self_attention, layer.before_self_attention.norm or layer.after_self_attention.norm)
        _fill_all(layer_spec.self_attention.linear, [attention.query_key_value, attention.output])
        if isinstance(layer, DecoderLayer):
            cross = layer.cross_attention
            _fill_norm(layer_spec.attention, layer.before_cross_attention.norm or layer.after_cross_attention.norm)
            _fill_all(layer_spec.attention.linear, [cross.query, cross.key_value, cross.output])
        _fill_norm(layer_spec.ffn, layer.before_feed_forward.norm or layer.after_feed_forward.norm)
        _fill_all([layer_spec.ffn.linear_0, layer_spec.ffn.linear_1], [feed_forward.expand, feed_forward.contract])
        if feed_forward.gate:
            _fill(layer_spec.ffn.linear_0_noact, feed_forward.gate)


def _fill_norm(spec: Any, norm: Any) -> None:
    spec.layer_norm.gamma = _array(norm.weight)
    if isinstance(norm, nn.LayerNorm):
        spec.layer_norm.beta = _array(norm.bias)


def _fill_all(specs: list[Any], linears: list[nn.Linear]) -> None:
    for spec, linear in zip(specs, linears, strict=True):
        _fill(spec, linear)


def _fill(spec: Any, linear: nn.Linear) -> None:
    spec.weight = _array(linear.weight)
    if linear.bias is not None:
        spec.bias = _array(linear.bias)


def _array(tensor: Tensor) -> Any:
    return tensor.detach().numpy().copy()
