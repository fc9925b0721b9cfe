"""Warm start: putting trained weights into a new model of any task."""

from pathlib import Path

from torch import Tensor, nn

from sockeye_like.config.finetuning import StartOptions
from sockeye_like.config.model import ModelOptions
from sockeye_like.core.errors import UserError
from sockeye_like.core.protocols import Start
from sockeye_like.models.convert.sockeye import in_our_layout
from sockeye_like.runtime.weight_files import BEST_NAME, load_weights
from sockeye_like.tasks.freezing import freeze

_NAMES_SHOWN = 4


def start_of(model: nn.Module, settings: StartOptions, shape: ModelOptions) -> Start:
    """Loads and freezes what the flags ask for."""
    path = (
        Path(settings.params) if settings.params else Path(settings.finetune, BEST_NAME) if settings.finetune else None
    )
    if path:
        _load(model, path, settings, shape)
    freeze(model, settings, shape)
    optimizer_from = Path(settings.finetune) if settings.finetune and settings.keep_optimizer_state else None
    return Start(is_seeded=not path, is_validated_first=bool(settings.finetune), optimizer_from=optimizer_from)


def _load(model: nn.Module, path: Path, settings: StartOptions, shape: ModelOptions) -> None:
    own = model.state_dict()
    weights = in_our_layout(load_weights(path), shape, own.keys(), path)
    # Gains are new by design, and a table of fixed positions is computed.
    computed = dict(model.named_buffers()).keys() & {name for name in own if name.endswith(".positions.weight")}
    missing = [
        name for name in own if name not in weights and name not in computed and not name.endswith("lhuc.weight")
    ]
    if missing and not settings.allow_missing_params:
        raise UserError(f"{path} lacks {_listed(missing)}. Check the model's flags, or add --allow-missing-params.")
    if (extra := [name for name in weights if name not in own]) and not settings.ignore_extra_params:
        raise UserError(f"The model lacks {_listed(extra)} of {path}. Check its flags, or add --ignore-extra-params.")
    for name in (name for name in own if name in weights and name not in computed):
        ours, theirs = own[name], weights[name]
        grows = (settings.extend_vocab and len(ours) > len(theirs)) or name.endswith(".positions.weight")
        if ours.shape[grows:] != theirs.shape[grows:]:
            raise UserError(
                f"{name} is {_size(theirs)} in {path}, but {_size(ours)} in this model. Give the flags and the "
                "vocabularies that it was trained with; --finetune takes all of them from its folder."
            )
        # A new row starts as the mean of the old ones, so its token is never likelier than they are on the whole.
        ours[len(theirs) :] = theirs.float().mean(0)
        ours[: len(theirs)] = theirs[: len(ours)]


def _listed(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else shown


def _size(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape))
