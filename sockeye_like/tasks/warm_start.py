"""Warm start: putting trained weights into a new model of any task."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from torch import Tensor, nn

from sockeye_like.config.finetuning import StartOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Start
from sockeye_like.models.convert.sockeye import in_our_layout
from sockeye_like.models.lora import add_adapters, base_weights, load_whole_weights, trained_beside_adapters
from sockeye_like.nn.embedding import TokenEmbedding
from sockeye_like.runtime.meta_weights import weights_are_needed
from sockeye_like.runtime.weight_files import BEST_NAME
from sockeye_like.tasks.freezing import freeze

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 4


def start_of(
    model: nn.Module,
    settings: StartOptions,
    shape: ModelOptions,
    output_layers: Sequence[nn.Module],
    new_modules: Sequence[str] = (),
) -> Start:
    """For a model of ours: loads, adapts and freezes what the flags ask for. The parent lacks the `new_modules`."""
    if settings.changed("lora_base_dtype"):
        raise UserError("--lora-base-dtype is only for pretrained models from transformers.")
    grown = []
    if settings.finetune and not (settings.params or settings.is_resumed):
        grown = _load(model, Path(settings.finetune, BEST_NAME), settings, shape, new_modules)
    # New rows would never train under adapters.
    vocabulary_rows = [
        parameter
        for module in model.modules()
        if settings.extend_vocab and (module in output_layers or isinstance(module, nn.Embedding | TokenEmbedding))
        for parameter in module.parameters(recurse=False)
    ]
    new = [parameter for name in new_modules for parameter in model.get_submodule(name).parameters()]
    also_trained = [*vocabulary_rows, *new]
    if settings.substitute and settings.lora.lora_rank:
        also_trained = trained_beside_adapters(model, Path(settings.substitute))
    start = adapt(model, settings, output_layers, also_trained, shape=shape)
    if not all(parameter.requires_grad for parameter in new):
        raise UserError(f"The new {_listed(list(new_modules))} layer would be frozen, and stay random. Freeze less.")
    warn_of_frozen_rows([model.get_parameter(name) for name in grown])
    return start


def warn_of_frozen_rows(grown: Sequence[nn.Parameter]) -> None:
    if not all(parameter.requires_grad for parameter in grown):
        logger.warning("The tokens of --extend-vocab have frozen embeddings, so they all stay alike. Freeze less.")


def adapt(
    model: nn.Module,
    settings: StartOptions,
    output_layers: Sequence[nn.Module],
    also_trained: Sequence[nn.Parameter],
    in_our_terms: Callable[[str], str] = str,
    shape: ModelOptions | None = None,
) -> Start:
    """For any model that has the weights of ``--finetune``. `also_trained` are left unfrozen beside adapters."""
    if settings.params and not settings.is_resumed:
        _load(model, Path(settings.params), settings, shape)
    if settings.lora.lora_rank:
        add_adapters(model, settings.lora, output_layers, also_trained)
    freeze(model, settings, bool(shape and shape.lhuc), in_our_terms)
    return Start(
        is_seeded=not (settings.params or settings.finetune),
        is_validated_first=bool(settings.finetune),
        optimizer_from=Path(settings.finetune) if settings.finetune and settings.keep_optimizer_state else None,
        base_weights=base_weights(model, settings.lora) if settings.lora.lora_rank else {},
    )


def _load(
    model: nn.Module, path: Path, settings: StartOptions, shape: ModelOptions | None, new_modules: Sequence[str] = ()
) -> list[str]:
    """Returns the names of the weights that have gained rows for new tokens."""
    if not weights_are_needed():
        return []
    own, grown = model.state_dict(), list[str]()
    weights = load_whole_weights(path)
    if shape:
        weights = in_our_layout(weights, shape, own.keys(), path)
    # Gains are new by design, and a table of fixed positions is computed.
    computed = dict(model.named_buffers()).keys() & {name for name in own if name.endswith(".positions.weight")}
    missing = [
        name
        for name in own
        if name not in weights
        and name not in computed
        and not (name.endswith("lhuc.weight") or name.partition(".")[0] in new_modules)
    ]
    if missing and not settings.allow_missing_params:
        raise UserError(f"{path} lacks {_listed(missing)}. Check the model's flags, or add --allow-missing-params.")
    if (extra := [name for name in weights if name not in own]) and not settings.ignore_extra_params:
        raise UserError(f"The model lacks {_listed(extra)} of {path}. Check its flags, or add --ignore-extra-params.")
    for name in (name for name in own if name in weights and name not in computed):
        ours, theirs = own[name], weights[name]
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
