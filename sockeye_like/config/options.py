"""Declaring a setting once: argparse, YAML, the flag reference and the resume check all read the declaration."""

import dataclasses
import enum
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from sockeye_like.config.kinds import Kind


class Change(enum.Enum):
    """When a setting may differ."""

    NEVER = enum.auto()
    ON_RESUME = enum.auto()
    #: Between the workers of one run too. For a file, the content is compared instead.
    PER_WORKER = enum.auto()
    #: An order to one launch, which is not stored with the run.
    PER_LAUNCH = enum.auto()


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    change: Change
    required: bool


def option(
    default: Any, kind: Kind, help: str, *aliases: str, change: Change = Change.NEVER, required: bool = False
) -> Any:
    declared = Option(default, kind, help, aliases, change, required)
    return dataclasses.field(default=default, metadata={"option": declared})


def with_default(group: type["Options"], name: str, default: Any) -> Any:
    """Another group's setting, declared again with this default."""
    declared = dataclasses.replace(options_of(group)[name], default=default)
    return dataclasses.field(default=default, metadata={"option": declared})


@dataclass(frozen=True)
class Unsupported:
    """A flag of Sockeye's that is refused by name. Its default may stand in a file, as in Sockeye's args.yaml."""

    feature: str
    default: Any = None
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings, titled by its docstring. A command's config inherits all of its groups."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = {}
    #: The one setting, if any, that is typed without its flag
    positional: ClassVar[str] = ""

    @classmethod
    def inherited(cls, given: Mapping[str, Any]) -> tuple[Mapping[str, Any], Collection[str]]:
        """Values that the `given` ones bring with them in place of defaults, and the names of those that must stay."""
        return {}, ()

    def own_faults(self) -> Iterator[str]:
        """How the settings of this one group contradict each other."""
        return iter(())

    def own_notes(self) -> Iterator[str]:
        """Which settings of this one group have no effect beside the others."""
        return iter(())

    def faults(self) -> list[str]:
        return [line for group in groups_of(type(self)) for line in vars(group).get("own_faults", _nothing)(self)]

    def notes(self) -> list[str]:
        return [line for group in groups_of(type(self)) for line in vars(group).get("own_notes", _nothing)(self)]

    def changed(self, *names: str) -> list[str]:
        """The flags among `names` that are not at their defaults."""
        declared = options_of(type(self))
        return [flag(name) for name in names if getattr(self, name) != declared[name].default]

    def without_effect(self, reason: str, *names: str) -> Iterator[str]:
        if flags := self.changed(*names):
            yield f"{', '.join(flags)}: no effect {reason}."


def _nothing(_: Options) -> tuple[str, ...]:
    return ()


def groups_of(config_type: type[Options]) -> list[type[Options]]:
    return [group for group in config_type.__mro__ if issubclass(group, Options) and group is not Options]


def options_of(config_type: type[Options]) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(config_type)}


def options_by_group(config_type: type[Options]) -> dict[type[Options], dict[str, Option]]:
    """A setting that is declared again stands with the group that did so."""
    left = options_of(config_type)
    return {group: {name: left.pop(name) for name in vars(group) if name in left} for group in groups_of(config_type)}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain_values(config: Options, group: type[Options] | None = None) -> dict[str, Any]:
    """The settings worth storing, as YAML and JSON hold them."""
    values = {
        name: getattr(config, name)
        for name, declared in options_of(group or type(config)).items()
        if declared.change is not Change.PER_LAUNCH
    }
    return {name: list(value) if isinstance(value, tuple) else value for name, value in sorted(values.items())}


def as_typed(value: Any) -> str:
    """A value as one would type it after its flag."""
    if isinstance(value, list | tuple):
        return ":".join(map(as_typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def differences(config: Options, other: Mapping[str, Any], *changes: Change) -> list[str]:
    """``--flag: other -> ours`` for each differing setting of those classes. One that `other` lacks is at default."""
    ours = plain_values(config)
    lines = []
    for name, declared in options_of(type(config)).items():
        if declared.change in changes:
            before, now = as_typed(other.get(name, declared.default)), as_typed(ours[name])
            if before != now:
                lines.append(f"{flag(name)}: {before} -> {now}")
    return lines
