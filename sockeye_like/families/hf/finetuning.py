"""What starting from a pretrained model means for the flags of any task."""

import logging
from collections.abc import Sequence
from typing import Any

from sockeye_like.config.options import Source, flag, flat_values
from sockeye_like.core.errors import UserError
from sockeye_like.families.options import SequenceSettings
from sockeye_like.nn.options import ModelOptions
from sockeye_like.storage.model_dir import ModelDir

logger = logging.getLogger(__name__)

UNTRACEABLE = "transformers' models branch on their input"

#: What each dropout flag is called in transformers' configurations
_DROPOUTS = {
    "transformer_dropout_prepost": ("dropout", "dropout_rate", "resid_pdrop", "embd_pdrop", "hidden_dropout"),
    "transformer_dropout_attention": ("attention_dropout", "attn_pdrop"),
    "transformer_dropout_act": ("activation_dropout",),
}
_LAYER_DROPS = ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")


def refuse_flags(settings: SequenceSettings, only_native: Sequence[str], never_ignored: Sequence[str]) -> None:
    """Refuses flags that shape a native model. A preset's are left out instead, but for the `never_ignored`."""
    names = [name for name in only_native if name not in _DROPOUTS]
    chosen = [name for name in names if settings.given(name) and settings.changed(name)]
    if flags := [*map(flag, chosen), *settings.changed(*never_ignored)]:
        raise UserError(
            f"{', '.join(dict.fromkeys(flags))}: only for this program's own models. {settings.start.finetune} brings "
            "its architecture and its tokenizer."
        )
    if flags := settings.changed(*names):
        logger.info("%s from the preset: no effect on a pretrained model.", ", ".join(flags))


def set_dropout(config: Any, settings: SequenceSettings, model: ModelOptions) -> None:
    """Sets the dropout rates that a flag or a preset gives. The others stay as published."""
    if settings.execution.parallel == "fsdp":
        for name in filter(lambda name: getattr(config, name, 0), _LAYER_DROPS):
            logger.info("--parallel fsdp: the model's %s is off, since all workers must run the same layers.", name)
            setattr(config, name, 0.0)
    for name, keys in _DROPOUTS.items():
        if settings.origin(name).source is Source.DEFAULT:
            continue
        rates, present = set(flat_values(model)[name]), [key for key in keys if hasattr(config, key)]
        if settings.given(name) and (len(rates) > 1 or not present):
            lack = "has one rate for both sides" if present else "has no such dropout of its own"
            raise UserError(f"{flag(name)}: a {config.model_type} model {lack}.")
        for key in present:
            setattr(config, key, max(rates))


def describe_commit(source: ModelDir) -> str:
    return f", commit {revision}" if (revision := source.origin["revision"]) else ""
