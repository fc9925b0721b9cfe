"""Putting trained weights into a new model of any task."""

from pathlib import Path

from torch import Tensor, nn

from sockeye_like.config.train import TrainConfig
from sockeye_like.errors import UserError
from sockeye_like.models.sockeye_weights import in_our_layout
from sockeye_like.protocols import Start
from sockeye_like.tasks.freezing import freeze
from sockeye_like.weight_files import BEST_NAME, load_weights

_NAMES_SHOWN = 4


def start_of(model: nn.Module, config: TrainConfig) -> Start:
    """Loads and freezes what the flags ask for."""
    path = Path(config.params) if config.params else Path(config.finetune, BEST_NAME) if config.finetune else None
    if path:
        _load(model, path, config)
    freeze(model, config)
    optimizer_from = Path(config.finetune) if config.finetune and config.keep_optimizer_state else None
    return Start(is_seeded=not path, is_validated_first=bool(config.finetune), optimizer_from=optimizer_from)


def _load(model: nn.Module, path: Path, config: TrainConfig) -> None:
    own = model.state_dict()
    weights = in_our_layout(load_weights(path), config, own.keys(), path)
    # Gains are new by design, and a table of fixed positions is computed.
    computed = dict(model.named_buffers()).keys() & {name for name in own if name.endswith(".positions.weight")}
    missing = [
        name for name in own if name not in weights and name not in computed and not name.endswith("lhuc.weight")
    ]
    if missing and not config.allow_missing_params:
        raise UserError(f"{path} lacks {_listed(missing)}. Check the model's flags, or add --allow-missing-params.")
    if (extra := [name for name in weights if name not in own]) and not config.ignore_extra_params:
        raise UserError(f"The model lacks {_listed(extra)} of {path}. Check its flags, or add --ignore-extra-params.")
    for name in (name for name in own if name in weights and name not in computed):
        ours, theirs = own[name], weights[name]
        grows = (config.extend_vocab and len(ours) > len(theirs)) or name.endswith(".positions.weight")
        if ours.shape[grows:] != theirs.shape[grows:]:
            raise UserError(
                f"{name} is {_size(theirs)} in {path}, but {_size(ours)} in this model. Give the flags and the "
                "vocabularies that it was trained with; --finetune takes all of them from its folder."
            )
        # A new row starts as the mean of the old ones, so its token is never likelier than they are on the whole.
        ours[len(theirs) :] = theirs.float().mean(0)
        ours[: len(theirs)] = theirs[: len(ours)]


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)


def _size(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape))
