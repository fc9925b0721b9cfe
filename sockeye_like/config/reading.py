"""From command-line words, argument files and keyword arguments to checked settings that know their origins.

All errors are reported at once.
"""

import argparse
import dataclasses
import difflib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

from sockeye_like.config import kinds
from sockeye_like.config.argument_files import preset_named, read_argument_file
from sockeye_like.config.command import CommandSettings, LogOptions
from sockeye_like.config.command_line import Flags, Settings, collect_words
from sockeye_like.config.kinds import check_limit
from sockeye_like.config.options import (
    Options,
    Origin,
    Requirement,
    Source,
    as_typed,
    flag,
    flat_values,
    nested,
    options_of,
    requirements_of,
)
from sockeye_like.core.errors import UserError

Arguments = Sequence[str] | argparse.Namespace

_PARENT_LAYER = 1


def read_settings(types: type[Settings] | Mapping[str, type[Settings]], command: str, arguments: Arguments) -> Settings:
    reader = Reader(Flags(types))
    reader.take_arguments(command, arguments)
    return reader.finish()


def settings_from(kind: type[Settings], values: Mapping[str, Any], where: str = "") -> Settings:
    """A checked group of settings from stored values or keyword arguments."""
    reader = Reader(Flags(kind))
    reader.take_values(values, where=where)
    return reader.finish(checks_presence=False)


def named_paths(settings: Options, is_wanted: Callable[[kinds.Kind], bool]) -> list[tuple[str, str]]:
    """The paths in the settings of some kind, each after the name of its setting."""
    declared = options_of(type(settings))
    return [
        (name, path)
        for name, value in flat_values(settings).items()
        if is_wanted(declared[name].kind) and value
        for path in ([value] if isinstance(value, str) else value)
    ]


def input_files(settings: Options) -> list[tuple[str, str]]:
    return named_paths(settings, lambda kind: kind.is_input)


def input_paths(settings: Options) -> list[str]:
    return [path for _, path in input_files(settings)]


class Reader(Generic[Settings]):
    """Builds settings from layers of values, of which a later one overrides the earlier ones."""

    def __init__(self, flags: Flags[Settings], present_name: Callable[[str], str] = lambda name: name) -> None:
        """`present_name` migrates the keys of a run's ``args.yaml`` that is given as ``--config``."""
        self.flags = flags
        self._present_name = present_name
        self.values = {name: declared.default for name, declared in flags.options.items()}
        self.origins = dict.fromkeys(self.values, Origin())
        self.presets: list[str] = []
        #: Settings whose files are no longer read, as by a resume
        self.may_be_absent: set[str] = set()
        self._files: list[str] = []
        self._aliases = {_key(alias): name for name, declared in flags.options.items() for alias in declared.aliases}
        self._layer = _PARENT_LAYER
        self._errors: list[str] = []
        self._notices: list[tuple[int, str]] = []
        self._unreadable: set[str] = set()

    def take_arguments(self, command: str, arguments: Arguments) -> None:
        """Take the ``--config`` files in order, and then what was given directly."""
        if isinstance(arguments, str):
            raise UserError("Give the arguments as a list of words, not as one string: shlex.split(...) makes one.")
        if isinstance(arguments, argparse.Namespace):
            values = dict(vars(arguments))
        else:
            values = self._collect(command, [str(word) for word in arguments])
        self.take_files(values.pop("config", None))
        given = values.pop("given", ())
        is_complete = isinstance(arguments, argparse.Namespace) and _has_every_setting(values)
        self.take_values(values, given if is_complete else None)

    def take_files(self, paths: Any) -> None:
        try:
            paths = kinds.several(kinds.INPUT_FILE).parse(paths or [])
        except ValueError as error:
            raise UserError(f"--config {error}.") from None
        for path in paths:
            self._take_file(path)

    def take_values(self, values: Mapping[str, Any], given: Collection[str] | None = None, where: str = "") -> None:
        """With `given`, the other values count only where they change something."""
        origin = self._next_layer(Source.TYPED)
        for name, value in values.items():
            self.take(name, value, origin, where, only_if_new=given is not None and name not in given)

    def take(self, name: str, value: Any, origin: Origin, where: str = "", only_if_new: bool = False) -> None:
        name, prefix = self._aliases.get(name, name), f"{where}: " if where else ""
        if name in self.flags.unsupported:
            default = self.flags.unsupported[name].default
            if value not in (None, []) and as_typed(value).lower() != as_typed(default).lower():
                self._errors.append(prefix + self._refusal(name))
        elif name not in self.values:
            self._errors.append(f"{prefix}{name!r} is not a setting.{self._suggestion(name, str)}")
        else:
            try:
                parsed = self._parse(name, value)
            except ValueError as error:
                self._errors.append(f"{prefix}{flag(name)} {error}.")
                self._unreadable.add(name)
                return
            if not (only_if_new and parsed == self.values[name]):
                self.values[name] = parsed
                self.origins[name] = dataclasses.replace(origin, is_explicit=value is not None)

    def inherit(self, values: Mapping[str, Any], binding: Collection[str]) -> None:
        """The parent model's values replace the defaults. Its `binding` ones also replace a preset's, and must stay."""
        for name, value in values.items():
            ours, origin = self.values.get(name), self.origin(name)
            self.take(name, value, Origin(Source.PARENT, _PARENT_LAYER), "--finetune")
            theirs = self.values.get(name)
            if name not in binding:
                if origin.is_given or origin.source is Source.PRESET:
                    self.values[name], self.origins[name] = ours, origin
            elif ours != theirs and origin.is_given:
                self._errors.append(
                    f"{flag(name)} is {as_typed(theirs)} in the --finetune model, not {as_typed(ours)}."
                )
            elif ours != theirs and origin.source is Source.PRESET:
                self.notice(f"{flag(name)} is {as_typed(theirs)} as in the --finetune model, not the preset's value.")

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, Origin())

    def notice(self, line: str, level: int = logging.INFO) -> None:
        self._notices.append((level, line))

    def give_way(self) -> Settings:
        """Leave out each value whose strict requirement a later layer has broken, and return the unchecked settings."""
        settings = self._settings()
        if not (unmet := settings.unmet(strict=True)):
            return settings
        for name, requirement in _deciders_first(requirements_of(type(settings))):
            if requirement.deciders and (name, requirement) in unmet:
                winner = max(requirement.deciders, key=lambda decider: self.origin(decider).layer)
                if self.origin(winner).layer > self.origin(name).layer:
                    # With the winner's layer, the default in turn overrides the settings that require this one.
                    self.leave_out(name, f"{flag(winner)} overrides it", self.origin(winner).layer)
                    settings = self._settings()
                    unmet = settings.unmet(strict=True)
        return settings

    def leave_out(self, name: str, cause: str, layer: int = 0) -> None:
        """Return a setting to its default, and tell the user."""
        giver = self.origin(name).name or "the --finetune model"
        self.notice(f"{flag(name)} {as_typed(self.values[name])} from {giver} is left out: {cause}.")
        self.values[name], self.origins[name] = self.flags.options[name].default, Origin(layer=layer)

    def finish(
        self, further_errors: Callable[[Settings], Iterable[str]] = lambda _: (), checks_presence: bool = True
    ) -> Settings:
        """With `checks_presence`, the required settings and the input files must be there."""
        settings = self.give_way()
        absences = self._absences(settings) if checks_presence else ()
        self.refuse_errors([*absences, *self._foreign_flags(), *settings.errors(), *further_errors(settings)])
        if isinstance(settings, CommandSettings):
            return dataclasses.replace(
                settings, notices=tuple(self._notices), presets=tuple(self.presets), argument_files=tuple(self._files)
            )
        return settings

    def refuse_errors(self, further: Sequence[str] = ()) -> None:
        errors = [*self._errors, *further]
        if len(errors) == 1:
            raise UserError(errors[0])
        if errors:
            raise UserError(f"{len(errors)} errors in the arguments:" + "".join(f"\n  - {error}" for error in errors))

    @property
    def _task(self) -> str:
        return "" if "" in self.flags.types else str(self.values["task"])

    def _settings(self) -> Settings:
        return nested(self.flags.types[self._task], self.values, self.origins)

    def _next_layer(self, source: Source, name: str = "") -> Origin:
        self._layer += 1
        return Origin(source, self._layer, name)

    def _collect(self, command: str, words: list[str]) -> dict[str, Any]:
        typed, leftover = collect_words(self.flags, command, words)
        unknown_flags = [word.partition("=")[0] for word in leftover if word.startswith("--")]
        for word in unknown_flags:
            self._errors.append(f"{word} is not a flag of {command}.{self._suggestion(_key(word), flag)}")
        if leftover and not unknown_flags:
            self._errors.append(f"{leftover[0]!r} belongs to no flag. See --help.")
        values = {}
        for name, occurrences in typed.items():
            if name in self.flags.unsupported:
                self._errors.append(self._refusal(name))
            elif name == "config" or self.flags.options[name].kind.nargs == "+":
                values[name] = occurrences
            else:
                values[name] = last = occurrences[-1]
                kind, dropped = self.flags.options[name].kind, [word for word in occurrences if word != last]
                if dropped and (kind.is_input or kind.is_input_folder):
                    line = f"{flag(name)} takes one path, so only {last} is read, and not {', '.join(dropped)}."
                    self.notice(line, logging.WARNING)
        return values

    def _take_file(self, path: str) -> None:
        try:
            entries = read_argument_file(path)
        except UserError as error:
            self._errors.append(str(error))
            self._unreadable.update(self.values)
            return
        self._files.append(path)
        if preset := preset_named(path):
            self.presets.append(preset)
        origin = self._next_layer(Source.PRESET if preset else Source.FILE, preset or path)
        is_complete, seen = _has_every_setting([_key(entry.key) for entry in entries]), set()
        for entry in entries:
            key = self._present_name(entry.key) if is_complete else entry.key
            name = self._aliases.get(_key(key), _key(key))
            if name in seen:
                self._errors.append(f"{entry.where}: {entry.key} is set twice. Keep one.")
            seen.add(name)
            # Sockeye's args.yaml, and a TrainConfig that was written out, also say where their values came from.
            if name not in ("config", "given"):
                self.take(name, entry.value, origin, entry.where, only_if_new=is_complete)
            elif entry.value and not is_complete:
                self.notice(f"{entry.where}: {name} is ignored in a file. List all after --config.", logging.WARNING)

    def _is_default(self, name: str) -> bool:
        return bool(self.values[name] == self.flags.options[name].default)

    def _foreign_flags(self) -> Iterator[str]:
        """Errors for the flags that only other tasks have."""
        by_tasks: dict[str, list[str]] = {}
        for name in self.values:
            if self._task not in (tasks := self.flags.tasks_with(name)):
                if not self._is_default(name):
                    by_tasks.setdefault(" or ".join(tasks), []).append(flag(name))
                elif self.origin(name).is_given:
                    self.notice(f"{flag(name)}: no effect with --task {self._task}.")
        for owners, flags in by_tasks.items():
            yield f"{', '.join(flags)}: only for --task {owners}, but the task is {self._task}."

    def _absences(self, settings: Settings) -> Iterator[str]:
        for name, declared in options_of(type(settings)).items():
            if declared.required and not self.values[name] and name not in self._unreadable:
                yield f"Give the {name}. See --help." if name == self.flags.positional else f"{flag(name)} is required."
        for name, path in input_files(settings):
            if not (os.path.exists(path) or name in self.may_be_absent):
                yield f"{flag(name)}: there is no file {path}."
            elif os.path.isdir(path) and not self.flags.options[name].kind.may_be_folder:
                yield f"{flag(name)}: {path} is a folder, not a file."

    def _parse(self, name: str, value: Any) -> Any:
        declared = self.flags.options[name]
        if value is None or (declared.required and value == declared.default):
            return declared.default
        parsed = declared.kind.parse(value)
        check_limit(name, parsed)
        if isinstance(parsed, tuple) and None in parsed and None not in declared.default:
            raise ValueError("needs a value on both sides")
        return parsed

    def _refusal(self, name: str) -> str:
        return f"{flag(name)} is not supported: this release has no {self.flags.unsupported[name].feature}."

    def _suggestion(self, name: str, spell: Callable[[str], str]) -> str:
        longer = [known for known in self.values if known.startswith(name) or known.endswith("_" + name)]
        nearest = sorted(longer, key=len) or difflib.get_close_matches(name, self.values, n=1)
        return f" Did you mean {spell(nearest[0])}?" if nearest else " See --help."


def _deciders_first(requirements: Mapping[str, Sequence[Requirement]]) -> Iterator[tuple[str, Requirement]]:
    """Each setting's requirements, after those of the settings that decide them, so that one pass is enough."""
    pending = dict(requirements)

    def visit(name: str) -> Iterator[tuple[str, Requirement]]:
        for requirement in pending.pop(name, ()):
            for decider in requirement.deciders:
                yield from visit(decider)
            yield name, requirement

    for name in requirements:
        yield from visit(name)


def _has_every_setting(names: Collection[str]) -> bool:
    """An args.yaml or a parser's namespace lists every setting, chosen or not, so only what it changes is given.

    It is known by having all the logging settings, which nobody writes out by hand.
    """
    return all(name in names for name in options_of(LogOptions))


def _key(word: str) -> str:
    return word.lstrip("-").replace("-", "_")
