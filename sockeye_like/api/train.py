"""`train` and its `TrainConfig`."""

import argparse
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from sockeye_like.config.command_line import Flags
from sockeye_like.config.reading import Reader
from sockeye_like.config.secrets import without_secrets
from sockeye_like.core.callbacks import AnyCallback, Hooks, TrainState, UpdateEvent
from sockeye_like.core.errors import UserError
from sockeye_like.core.metric_names import loss_name_errors
from sockeye_like.core.protocols import LossFunction, Metric, ModifyModel
from sockeye_like.process.lifecycle import environment
from sockeye_like.storage.migrations import present_name
from sockeye_like.tasks.arguments import read_train_settings
from sockeye_like.tasks.table import TASKS, model_files, train_settings

_FLAGS = Flags(train_settings())


def _with_a_field_for_each_flag(cls: type["TrainConfig"]) -> type["TrainConfig"]:
    for name, declared in _FLAGS.options.items():
        cls.__annotations__[name] = Any
        setattr(cls, name, declared.default)
    return dataclasses.dataclass(frozen=True, init=False, kw_only=True)(cls)


@_with_a_field_for_each_flag
class TrainConfig:
    """The arguments of train as a frozen dataclass, with a field for each flag. `train` checks them."""

    #: Presets or argument files. The other fields show their values, unless they are given too.
    config: Any = None
    #: The names that were passed, which count even at their defaults. ``dataclasses.replace`` hands them on.
    given: tuple[str, ...] = dataclasses.field(default=(), compare=False, repr=False)

    def __init__(self, *, config: Any = None, given: Sequence[str] | None = None, **settings: Any) -> None:
        for name in settings.keys() - _FLAGS.options.keys():
            raise TypeError(f"TrainConfig got an unexpected keyword argument {name!r}")
        reader = Reader(_FLAGS, present_name)
        reader.take_files(config)
        reader.refuse_errors()
        vars(self).update(reader.values | settings, config=config, given=tuple(settings if given is None else given))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def train(
    args: Sequence[str] | argparse.Namespace | TrainConfig,
    custom_metrics_logger: Callable[[dict[str, float], int], object] | None = None,
    checkpoint_callback: Callable[[int], object] | None = None,
    *,
    metrics: Sequence[Metric | str] = (),
    callbacks: Sequence[AnyCallback] = (),
    update_callbacks: Sequence[Callable[[UpdateEvent], object]] = (),
    losses: Mapping[str, LossFunction] | None = None,
    modify_model: ModifyModel | None = None,
) -> TrainState:
    """Train a model, or resume the run in the output folder.

    Callbacks run on the primary worker. `losses` are added to the task's loss, and ``modify_model(model)`` returns the
    model to train in place of the built one.
    Raises `UserError` for errors in the flags or files, `RunFailed` for divergence and the like, `Interrupted` after
    saving on a signal, and a callback's exception after saving too.
    """
    hooks = Hooks.of(callbacks, update_callbacks, checkpoint_callback, custom_metrics_logger)
    if isinstance(metrics, str | Metric):
        raise UserError("Give metrics as a list, as in metrics=[Metric(name, function)].")
    custom = [metric for metric in metrics if isinstance(metric, Metric)]
    if losses is not None and not (isinstance(losses, Mapping) and all(map(callable, losses.values()))):
        raise UserError('losses takes a dict of functions, as in losses={"name": function}.')
    for error in loss_name_errors(losses or (), custom):
        raise UserError(error)
    arguments = argparse.Namespace(**vars(args)) if isinstance(args, TrainConfig) else args
    settings = read_train_settings(arguments, metrics, modify_model)
    with environment(settings.device.env):
        # torch takes seconds to import and reads the environment as it does, so it comes after both steps above.
        from sockeye_like.tasks.customized import CustomizedData
        from sockeye_like.training.run import run

        device = dataclasses.replace(settings.device, env=without_secrets(settings.device.env))
        settings = dataclasses.replace(settings, device=device, has_custom_losses=bool(losses))
        words = list(map(str, args)) if isinstance(args, Sequence) else None
        data = CustomizedData(TASKS[settings.task].data_module(settings), losses or {}, modify_model is not None)
        return run(settings, data, hooks, custom, model_files(), words)
