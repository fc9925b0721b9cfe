"""Declaring a setting once: argparse, YAML, the flag reference and the resume check all read the declaration.

Settings are nested in groups, such as ``settings.schedule.learning_rate_warmup``. Their names are unique within a
command, so flags, YAML keys and stored values are flat.
"""

import dataclasses
import enum
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from sockeye_like.config.kinds import Kind


class Change(enum.Enum):
    """When a setting may differ."""

    NEVER = enum.auto()
    ON_RESUME = enum.auto()
    #: Between the workers of one run too. For a file, the content is compared instead.
    PER_WORKER = enum.auto()
    #: It applies to one launch, and is not stored with the run.
    PER_LAUNCH = enum.auto()


class Source(enum.Enum):
    """Where a value came from."""

    DEFAULT = "default"
    PARENT = "parent model"
    PRESET = "preset"
    FILE = "file"
    TYPED = "typed"
    RUN = "resumed run"


@dataclass(frozen=True)
class Origin:
    source: Source = Source.DEFAULT
    #: A later layer overrides an earlier one: default, parent model, each ``--config`` in turn, typed flags.
    layer: int = 0
    #: Of the preset or the file
    name: str = ""
    #: False where the user left the choice open, as a null does
    is_explicit: bool = True

    @property
    def is_given(self) -> bool:
        return self.is_explicit and self.source in (Source.FILE, Source.TYPED)


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    change: Change
    required: bool
    #: The name that it had in an earlier release, which works wherever the present one does
    former: str | None


def option(
    default: Any,
    kind: Kind,
    help: str,
    *aliases: str,
    change: Change = Change.NEVER,
    required: bool = False,
    former: str | None = None,
) -> Any:
    spellings = (*aliases, flag(former)) if former else aliases
    declared = Option(default, kind, help, spellings, change, required, former)
    return dataclasses.field(default=default, metadata={"option": declared})


def same_as(other: type["Options"], name: str, **changes: Any) -> Any:
    """Another group's setting, declared again, perhaps with another `default`."""
    declared = dataclasses.replace(options_of(other)[name], **changes)
    return dataclasses.field(default=declared.default, metadata={"option": declared})


def group(group_type: type["Options"], **defaults: Any) -> Any:
    """A nested group, perhaps with other defaults than its own."""
    metadata = {"group": group_type, "defaults": defaults}
    return dataclasses.field(default_factory=functools.partial(group_type, **defaults), metadata=metadata)


class Conflict(str):
    """The message of an error that goes away if the `weak` settings return to their defaults.

    The reader resets those that come from an earlier layer than one of the `strong` settings. That is how a typed
    flag overrides a preset's other settings. If the conflict is `mutual`, either side may win.
    """

    sides: list[tuple[Sequence[str], Sequence[str]]]

    def __new__(cls, message: str, weak: Sequence[str], strong: Sequence[str], mutual: bool = False) -> "Conflict":
        conflict = super().__new__(cls, message)
        conflict.sides = [(weak, strong), (strong, weak)] if mutual else [(weak, strong)]
        return conflict


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings, titled by its docstring. It sees its own settings and its nested groups, and no others."""

    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def own_errors(self) -> Iterator[str]:
        """How the settings contradict each other, apart from what the nested groups report."""
        return iter(())

    def own_notes(self) -> Iterator[str]:
        """Which settings have no effect beside the others, apart from what the nested groups report."""
        return iter(())

    def errors(self) -> list[str]:
        return [*self.own_errors(), *(line for one in self._groups() for line in one.errors())]

    def notes(self) -> list[str]:
        return [*self.own_notes(), *(line for one in self._groups() for line in one.notes())]

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin())

    def given(self, *names: str) -> list[str]:
        """The flags among `names` that the user has typed or written in a file, whatever their values."""
        return [flag(name) for name in names if self.origin(name).is_given]

    def changed(self, *names: str) -> list[str]:
        """The flags among `names` that ask for something else than their defaults."""
        values, declared = flat_values(self), options_of(type(self))
        is_set = [name for name in names if self.origin(name).source is not Source.DEFAULT]
        return [flag(name) for name in is_set if values[name] != declared[name].default]

    def without_effect(self, reason: str, *names: str) -> Iterator[str]:
        chosen = [name for name in names if self.origin(name).source is not Source.PARENT]
        if flags := [flag(name) for name in chosen if self.given(name) or self.changed(name)]:
            yield f"{', '.join(flags)}: no effect {reason}."

    def _groups(self) -> list["Options"]:
        return [getattr(self, field.name) for field in dataclasses.fields(self) if "group" in field.metadata]


Group = TypeVar("Group", bound=Options)


def options_of(group_type: type[Options]) -> Mapping[str, Option]:
    """All its settings by name, those of nested groups included."""
    return _declared_in(cast(Any, group_type))


@functools.cache
def _declared_in(group_type: Any) -> Mapping[str, Option]:
    found: dict[str, Option] = {}
    for field in dataclasses.fields(group_type):
        if "option" in field.metadata:
            found[field.name] = field.metadata["option"]
        elif "group" in field.metadata:
            for name, declared in options_of(field.metadata["group"]).items():
                default = field.metadata["defaults"].get(name, declared.default)
                found[name] = dataclasses.replace(declared, default=default)
    return found


def nested(group_type: type[Group], values: Mapping[str, Any], origins: Mapping[str, Origin]) -> Group:
    """The inverse of `flat_values`. `values` must have every setting."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(group_type):
        if "option" in field.metadata:
            fields[field.name] = values[field.name]
        elif "group" in field.metadata:
            fields[field.name] = nested(field.metadata["group"], values, origins)
    own = {name: origins[name] for name in options_of(group_type) if name in origins}
    return group_type(origins=own, **fields)


def flat_values(options: Options) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for field in dataclasses.fields(options):
        if "option" in field.metadata:
            values[field.name] = getattr(options, field.name)
        elif "group" in field.metadata:
            values |= flat_values(getattr(options, field.name))
    return values


def plain_values(options: Options) -> dict[str, Any]:
    """The settings worth storing, as YAML and JSON hold them."""
    declared = options_of(type(options))
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in sorted(flat_values(options).items())
        if declared[name].change is not Change.PER_LAUNCH
    }


def with_present_names(group_type: type[Options], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `stored` are names or flags, perhaps those of an earlier release."""
    renamed = {one.former: name for name, one in options_of(group_type).items() if one.former}
    renamed |= {flag(former): flag(name) for former, name in renamed.items()}
    return {renamed.get(key, key): value for key, value in stored.items()}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(value: Any) -> str:
    """A value as one would type it after its flag."""
    if isinstance(value, list | tuple):
        return ":".join(map(as_typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def differences(options: Options, other: Mapping[str, Any], *changes: Change) -> list[str]:
    """``--flag: other -> ours`` for each differing setting of those classes. One that `other` lacks is at default."""
    ours, theirs = flat_values(options), with_present_names(type(options), other)
    lines = []
    for name, declared in options_of(type(options)).items():
        if declared.change in changes:
            before, now = as_typed(theirs.get(name, declared.default)), as_typed(ours[name])
            if before != now:
                lines.append(f"{flag(name)}: {before} -> {now}")
    return lines
