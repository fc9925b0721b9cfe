"""Declaring a setting once: argparse, YAML, the flag reference and the resume check all read the declaration.

Settings are nested in groups, such as ``settings.schedule.learning_rate_warmup``. Their names are unique within a
command, so flags, YAML keys and stored values are flat.

A declaration also says when its setting applies:

- ``requires=using("time_masks")``: without ``--time-masks`` the setting has no effect, and the log says so.
- ``requires=strictly(using("amp"))``: without ``--amp`` it is refused. But where ``--amp false`` comes from a later
  layer than the setting, as a typed flag after a preset does, the setting gives way and returns to its default.

Where a group nests or inherits a setting, its table `requirements` can ask more of it.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar, cast

from sockeye_like.config.kinds import Kind

Group = TypeVar("Group", bound="Options")


class Change(enum.Enum):
    """When a setting may differ."""

    NEVER = enum.auto()
    ON_RESUME = enum.auto()
    #: It may differ on a resume and between the workers of one run. For a file, the content is compared instead.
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
    #: The name of the preset or the file
    name: str = ""
    #: False where the user left the choice open, as a null does
    is_explicit: bool = True

    @property
    def is_given(self) -> bool:
        return self.is_explicit and self.source in (Source.FILE, Source.TYPED)


@dataclass(frozen=True)
class Requirement:
    """A condition under which a setting applies. `using`, `having` and their negations make one."""

    #: What must be there or be absent, as users read it: "--amp", "a CTC loss"
    subject: str
    #: The test, which gets the group that declares the requirement
    is_present: Callable[[Any], object]
    is_wanted: bool = True
    #: The settings that decide it. Under a strict requirement, a value gives way to one of these from a later layer.
    deciders: tuple[str, ...] = ()
    is_strict: bool = False
    #: In place of the usual wording of the error
    error: str = ""

    @property
    def message(self) -> str:
        """The note or the error, with ``{flags}`` for the settings that fail the requirement."""
        if not self.is_strict:
            return f"{{flags}}: no effect {'without' if self.is_wanted else 'with'} {self.subject}."
        if self.is_wanted:
            return self.error or f"{self.subject} is needed for {{flags}}."
        return self.error or f"{{flags}} cannot be used with {self.subject}."


Requirements = dict[str | tuple[str, ...], Requirement]


def having(subject: str, is_present: Callable[[Any], object], *deciders: str) -> Requirement:
    return Requirement(subject, is_present, deciders=deciders)


def not_having(subject: str, is_present: Callable[[Any], object], *deciders: str) -> Requirement:
    return Requirement(subject, is_present, is_wanted=False, deciders=deciders)


def using(name: str, *values: Any) -> Requirement:
    """The setting `name` is switched on, or has one of `values` if there are any."""
    if not values:
        return having(flag(name), lambda group: flat_values(group)[name], name)
    *others, last = map(as_typed, values)
    choices = f"{', '.join(others)} or {last}" if others else last
    return having(f"{flag(name)} {choices}", lambda group: flat_values(group)[name] in values, name)


def not_using(name: str, *values: Any) -> Requirement:
    return dataclasses.replace(using(name, *values), is_wanted=False)


def strictly(requirement: Requirement, error: str = "", gives_way: bool = True) -> Requirement:
    """Where `requirement` is not met, any value but the default is an error, unless it can give way."""
    deciders = requirement.deciders if gives_way else ()
    return dataclasses.replace(requirement, is_strict=True, error=error, deciders=deciders)


@dataclass(frozen=True)
class Option:
    default: Any
    kind: Kind
    help: str
    aliases: tuple[str, ...]
    change: Change
    required: bool
    requires: Requirement | list[Requirement] | None


def option(
    default: Any,
    kind: Kind,
    help: str,
    *aliases: str,
    change: Change = Change.NEVER,
    required: bool = False,
    requires: Requirement | list[Requirement] | None = None,
) -> Any:
    declared = Option(default, kind, help, aliases, change, required, requires)
    return dataclasses.field(default=default, metadata={"option": declared})


def same_as(other: type["Options"], name: str, **changes: Any) -> Any:
    """Another group's setting, declared again, perhaps with another `default`."""
    declared = dataclasses.replace(options_of(other)[name], **changes)
    return dataclasses.field(default=declared.default, metadata={"option": declared})


def group(group_type: type["Options"], **defaults: Any) -> Any:
    """A nested group, perhaps with other defaults."""
    metadata = {"group": group_type, "defaults": defaults}
    return dataclasses.field(default_factory=functools.partial(group_type, **defaults), metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of settings, titled by its docstring. It sees its settings and its nested groups, and no others."""

    #: What the group requires of settings that it nests or inherits, by their names. A subclass adds to the table.
    requirements: ClassVar[Requirements] = {}

    origins: Mapping[str, Origin] = dataclasses.field(default_factory=dict, compare=False, repr=False)

    def extra_errors(self) -> Iterator[str]:
        """The errors of this group that no requirement expresses, such as one size not dividing another."""
        return iter(())

    def extra_notes(self) -> Iterator[str]:
        """The notes of this group that no requirement expresses."""
        return iter(())

    def errors(self) -> list[str]:
        extra = [line for group in self._groups() for line in group.extra_errors()]
        return [*_messages(self.unmet(strict=True)), *extra]

    def notes(self) -> list[str]:
        extra = [line for group in self._groups() for line in group.extra_notes()]
        return [*_messages(self.unmet(strict=False)), *extra]

    def unmet(self, strict: bool) -> list[tuple[str, Requirement]]:
        """The strict requirements that changed settings fail, or the others that chosen settings fail."""
        return [
            (name, requirement)
            for group in self._groups()
            for name, requirement in _requirements_in(cast(Any, type(group)))
            if requirement.is_strict == strict
            and (group.changed(name) if strict else group._is_chosen(name))
            and bool(requirement.is_present(group)) != requirement.is_wanted
        ]

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin())

    def given(self, *names: str) -> list[str]:
        """The flags among `names` that the user has typed or written in a file, whatever their values."""
        return [flag(name) for name in names if self.origin(name).is_given]

    def changed(self, *names: str) -> list[str]:
        """The flags among `names` that ask for something else than their defaults."""
        is_set = [name for name in names if self.origin(name).source is not Source.DEFAULT]
        return [flag(name) for name in is_set if flat_values(self)[name] != options_of(type(self))[name].default]

    def without_effect(self, reason: str, *names: str) -> Iterator[str]:
        """A note for a reason that lies outside the settings, such as the kind of model or data."""
        if flags := [flag(name) for name in names if self._is_chosen(name)]:
            yield f"{', '.join(flags)}: no effect {reason}."

    def _is_chosen(self, name: str) -> bool:
        origin = self.origin(name)
        return origin.is_given or (origin.source is not Source.PARENT and bool(self.changed(name)))

    def _groups(self) -> Iterator["Options"]:
        """This group and all that are nested in it."""
        yield self
        for field in dataclasses.fields(self):
            if "group" in field.metadata:
                yield from getattr(self, field.name)._groups()


def options_of(group_type: type[Options]) -> Mapping[str, Option]:
    """All the settings of a group by name, those of nested groups included."""
    return _declared_in(cast(Any, group_type))


def requirements_of(group_type: type[Options]) -> dict[str, list[Requirement]]:
    """For each setting of a group, all that is required of it. An outer group's requirements come first."""
    found: dict[str, list[Requirement]] = {name: [] for name in options_of(group_type)}
    for name, requirement in _requirements_in(cast(Any, group_type)):
        found[name].append(requirement)
    for field in dataclasses.fields(group_type):
        if "group" in field.metadata:
            for name, requirements in requirements_of(field.metadata["group"]).items():
                found[name] += requirements
    return found


def nested(group_type: type[Group], values: Mapping[str, Any], origins: Mapping[str, Origin]) -> Group:
    """The inverse of `flat_values`. `values` must have every setting."""
    fields: dict[str, Any] = {}
    for field in dataclasses.fields(group_type):
        if "option" in field.metadata:
            fields[field.name] = values[field.name]
        elif "group" in field.metadata:
            fields[field.name] = nested(field.metadata["group"], values, origins)
    return group_type(origins={name: origins[name] for name in options_of(group_type) if name in origins}, **fields)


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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_typed(value: Any) -> str:
    """A value as it is typed after its flag."""
    if isinstance(value, list | tuple):
        return ":".join(map(as_typed, value))
    if isinstance(value, bool):
        return str(value).lower()
    return "unset" if value is None else str(value)


def differences(options: Options, other: Mapping[str, Any], *changes: Change) -> list[str]:
    """``--flag: other -> ours`` for each differing setting with one of `changes`. Absent means default."""
    ours, lines = flat_values(options), []
    for name, declared in options_of(type(options)).items():
        if declared.change in changes:
            before, now = as_typed(other.get(name, declared.default)), as_typed(ours[name])
            if before != now:
                lines.append(f"{flag(name)}: {before} -> {now}")
    return lines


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


@functools.cache
def _requirements_in(group_type: Any) -> list[tuple[str, Requirement]]:
    """The requirements that are tested on this group itself, and not on a nested one."""
    found: list[tuple[str, Requirement]] = []
    for field in dataclasses.fields(group_type):
        if "option" in field.metadata and (requires := field.metadata["option"].requires):
            listed = requires if isinstance(requires, list) else [requires]
            found += [(field.name, requirement) for requirement in listed]
    for base in reversed(group_type.__mro__):
        for key, requirement in vars(base).get("requirements", {}).items():
            names = [key] if isinstance(key, str) else key
            found += [(name, requirement) for name in names if name in options_of(group_type)]
    return found


def _messages(unmet: Iterable[tuple[str, Requirement]]) -> list[str]:
    """Settings that fail for the same reason share a line."""
    flags: dict[str, list[str]] = {}
    for name, requirement in unmet:
        flags.setdefault(requirement.message, []).append(flag(name))
    return [message.format(flags=", ".join(failing)) for message, failing in flags.items()]
