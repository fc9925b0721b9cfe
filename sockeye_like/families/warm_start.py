"""Warm start: putting trained weights into a new model, modifying it, adding adapters and freezing parameters."""

import difflib
import fnmatch
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Start
from sockeye_like.device.meta import weights_are_needed
from sockeye_like.families.modification import Modified, check_decoding, modify
from sockeye_like.families.options import StartOptions
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.nn.lora import add_adapters, base_weights, load_whole_weights, trained_beside_adapters
from sockeye_like.nn.nf4 import weights_in
from sockeye_like.nn.options import ModelOptions
from sockeye_like.nn.sockeye_weights import in_our_layout, our_name
from sockeye_like.storage.model_dir import BEST_NAME, ModelDir
from sockeye_like.storage.weights import Weights

logger = logging.getLogger(__name__)

#: A speech model's subsampling counts as its source embedding.
_SOURCE_EMBEDDING = r"(source_embedding|subsampling)\."
_NAMES_SHOWN = 4


def parameter_counts(model: nn.Module, native_name: Callable[[str], str] = str) -> str:
    sizes = [(native_name(name), weights_in(parameter)) for name, parameter in model.named_parameters()]

    def count(*parts: str) -> int:
        return sum(size for name, size in sizes if name.split(".")[0] in parts)

    total = sum(size for _, size in sizes)
    frozen = sum(weights_in(parameter) for parameter in model.parameters() if not parameter.requires_grad)
    encoder, decoder = count("subsampling", "encoder"), count("decoder", "predictor")
    return (
        f"Parameters: {total:,} total, {encoder:,} encoder, {decoder:,} decoder, "
        f"{total - encoder - decoder:,} embeddings and output layer, {frozen:,} frozen"
    )


def start_of(
    model: nn.Module,
    settings: StartOptions,
    shape: ModelOptions,
    output_layers: Sequence[nn.Module],
    new_modules: Sequence[str] = (),
) -> Start:
    """Loads, adapts and freezes a native model as the flags ask. The parent lacks the `new_modules`."""
    if settings.changed("lora_base_dtype"):
        raise UserError("--lora-base-dtype is only for pretrained models from transformers.")
    # New rows would never train under adapters.
    vocabulary_rows = [
        parameter
        for module in model.modules()
        if settings.extend_vocab and (module in output_layers or isinstance(module, nn.Embedding | TokenEmbedding))
        for parameter in module.parameters(recurse=False)
    ]
    new = [parameter for name in new_modules for parameter in model.get_submodule(name).parameters()]
    also_trained = Path(settings.substitute) if settings.substitute else [*vocabulary_rows, *new]
    start = adapt(model, settings, output_layers, also_trained, shape=shape, new_modules=new_modules)
    if not all(parameter.requires_grad for parameter in new):
        raise UserError(f"The new {_listed(list(new_modules))} layer would be frozen, and stay random. Freeze less.")
    return start


def warn_of_frozen_rows(grown: Sequence[nn.Parameter]) -> None:
    if not all(parameter.requires_grad for parameter in grown):
        logger.warning("The tokens of --extend-vocab have frozen embeddings, so they all stay alike. Freeze less.")


def adapt(
    model: nn.Module,
    settings: StartOptions,
    output_layers: Sequence[nn.Module],
    also_trained: Sequence[nn.Parameter] | Path,
    native_name: Callable[[str], str] = str,
    shape: ModelOptions | None = None,
    new_modules: Sequence[str] = (),
) -> Start:
    """Applies --params, ``modify_model``, adapters and freezing to any model. Only a native one has a `shape`.

    `also_trained` are left unfrozen beside adapters: parameters, or those that the run in a folder has trained.
    """
    modified, grown = _load_and_modify(model, settings, shape, new_modules)
    if settings.finetune and settings.keep_optimizer_state and not settings.is_resumed:
        # An optimizer knows its parameters only by their order.
        theirs = ModelDir.open_for_training(settings.finetune).modification
        if (theirs and theirs.tensors) != (modified and modified.record.tensors):
            raise UserError(
                f"--keep-optimizer-state needs the tensors of {settings.finetune}, but modify_model differs."
            )
    if settings.lora.lora_rank:
        if isinstance(also_trained, Path):
            also_trained = trained_beside_adapters(model, also_trained)
        if modified:
            # An adapter on a frozen layer of random weights would learn little.
            output_layers = [*output_layers, *modified.new_modules]
            also_trained = [*also_trained, *(new for new in modified.new_parameters if new.requires_grad)]
        add_adapters(model, settings.lora, output_layers, also_trained, settings.is_resumed)
    _freeze(model, settings, bool(shape and shape.lhuc), native_name)
    warn_of_frozen_rows(grown)
    return Start(
        is_seeded=not (settings.params or settings.finetune or modified),
        is_validated_first=bool(settings.finetune),
        optimizer_from=Path(settings.finetune) if settings.finetune and settings.keep_optimizer_state else None,
        base_weights=base_weights(model, settings.lora) if settings.lora.lora_rank else {},
        modification=modified.record if modified else None,
    )


def _load_and_modify(
    model: nn.Module, settings: StartOptions, shape: ModelOptions | None, new_modules: Sequence[str]
) -> tuple[Modified | None, list[nn.Parameter]]:
    """The function sees the trained weights, unless they are those of its own result. Also returns what has grown."""
    # transformers has loaded those of a pretrained parent, unless that is modified.
    parent = (
        Path(settings.finetune, BEST_NAME) if settings.finetune and (shape or settings.parent_is_modified) else None
    )
    path = Path(settings.params) if settings.params else parent
    if not path or settings.is_resumed or not weights_are_needed():
        return _modify(model, settings), []
    weights = load_whole_weights(path)
    if shape:
        weights = in_our_layout(weights, shape, model.state_dict().keys(), path)
    is_later = settings.parent_is_modified or (settings.params and weights.keys() - model.state_dict().keys())
    modified = _modify(model, settings) if is_later else None
    names = _load(model, weights, path, settings, () if settings.params else new_modules)
    grown = [model.get_parameter(name) for name in names]
    return modified or _modify(model, settings), grown


def _modify(model: nn.Module, settings: StartOptions) -> Modified | None:
    if not (modifier := settings.modifier):
        return None
    modified = modify(model, modifier.function, modifier.seed)
    if modifier.earlier and modifier.earlier.tensors != modified.record.tensors:
        raise UserError(
            "The run cannot be resumed: modify_model now gives tensors of other names or shapes, or freezes others, "
            f"than {modifier.earlier.function} did when it began. Restore the function, or choose another --output."
        )
    if modified.record.is_needed and weights_are_needed() and not settings.is_resumed:
        check_decoding(model, modified.new_parameters)
    return modified


def _freeze(model: nn.Module, settings: StartOptions, only_lhuc: bool, native_name: Callable[[str], str]) -> None:
    """`native_name` tells what a pretrained model's parameters would be called in ours."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    for pattern in settings.fixed_param_names:
        if not (names := fnmatch.filter(by_name, pattern) or fnmatch.filter(by_name, our_name(pattern))):
            (nearest,) = difflib.get_close_matches(our_name(pattern), by_name, 1, 0)
            raise UserError(f"--fixed-param-names: no parameter is named {pattern}. The nearest is {nearest}.")
        for name in names:
            by_name[name].requires_grad_(False)
    trained = r".*\.lhuc\." if only_lhuc else _trained(settings, list(map(native_name, by_name)))
    # As in Sockeye, a tied matrix goes by its first name, which is that of an embedding.
    for name, parameter in model.named_parameters():
        parameter.requires_grad &= bool(re.match(trained, native_name(name)))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("Every parameter of this model is frozen, so there is nothing to train.")
    if settings.fixed_param_strategy and all(re.match(trained, native_name(name)) for name in by_name):
        logger.warning("--fixed-param-strategy %s freezes nothing of this model.", settings.fixed_param_strategy)


def _trained(settings: StartOptions, names: Sequence[str]) -> str:
    """A pattern that matches the names of the parameters that --fixed-param-strategy leaves to train."""
    encoder_depth, decoder_depth = (
        len({match[0] for name in names if (match := re.match(rf"{side}\.layers\.\d+", name))})
        for side in ("encoder", "decoder")
    )
    lower_half = "|".join(map(str, range(encoder_depth // 2)))
    outer = rf"(encoder\.layers\.(0|{encoder_depth - 1})|decoder\.layers\.(0|{decoder_depth - 1}))\."
    return {
        None: "",
        "all_except_decoder": r"(decoder|predictor)\.",
        "all_except_outer_layers": outer,
        "all_except_embeddings": rf"{_SOURCE_EMBEDDING}|target_embedding\.",
        "all_except_output_proj": r"(output|ctc|selection)\.",
        "all_except_feed_forward": r".*\.(feed_forward|first|second)\.(expand|contract)\.",
        "encoder_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.)",
        "encoder_half_and_source_embeddings": rf"(?!{_SOURCE_EMBEDDING}|encoder\.layers\.({lower_half})\.)",
    }[settings.fixed_param_strategy]


def _load(
    model: nn.Module, weights: Weights, path: Path, settings: StartOptions, new_modules: Sequence[str]
) -> list[str]:
    """Loads the weights of a file, and returns the names of those that have gained rows for new tokens."""
    present, grown = model.state_dict(), list[str]()
    # Gains are new by design, and a table of fixed positions is computed.
    computed = dict(model.named_buffers()).keys() & {name for name in present if name.endswith(".positions.weight")}
    missing = [
        name
        for name in present
        if name not in weights
        and name not in computed
        and not (name.endswith("lhuc.weight") or name.partition(".")[0] in new_modules)
    ]
    if missing and not settings.allow_missing_params:
        raise UserError(f"{path} lacks {_listed(missing)}. Check the model's flags, or add --allow-missing-params.")
    if (extra := [name for name in weights if name not in present]) and not settings.ignore_extra_params:
        raise UserError(f"The model lacks {_listed(extra)} of {path}. Check its flags, or add --ignore-extra-params.")
    first_names = dict[Tensor, str]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(parameter, name) if name in weights else name
        if first != name and not weights[first].equal(weights[name]):
            raise UserError(
                f"This model ties {first} and {name}, but they differ in {path}. Give the --weight-tying-type that it "
                "was trained with; --finetune takes all flags from its folder."
            )
    for name in (name for name in present if name in weights and name not in computed):
        ours, theirs = present[name], weights[name]
        if ours.shape == theirs.shape:
            ours.copy_(theirs)
            continue
        grows = (settings.extend_vocab and len(ours) > len(theirs)) or name.endswith(".positions.weight")
        if ours.shape[grows:] != theirs.shape[grows:]:
            raise UserError(
                f"{name} is {_size(theirs)} in {path}, but {_size(ours)} in this model. Give the flags and the "
                "vocabularies that it was trained with; --finetune takes all of them from its folder."
            )
        # A new row starts as the mean of the old ones, so its token is never likelier than they are on the whole.
        ours[len(theirs) :] = theirs.float().mean(0)
        ours[: len(theirs)] = theirs[: len(ours)]
        grown += [] if name.endswith(".positions.weight") else [name]
    return grown


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def _size(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape))
