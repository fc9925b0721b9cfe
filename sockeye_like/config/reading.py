"""From command-line words, a Namespace or a config object to a checked config. All faults are told at once."""

import argparse
import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from sockeye_like.config import kinds
from sockeye_like.config.argument_files import read_argument_file
from sockeye_like.config.command_line import build_parser, with_switches_closed
from sockeye_like.config.options import Options, as_typed, flag, options_of
from sockeye_like.errors import UserError

ConfigType = TypeVar("ConfigType", bound=Options)


def read_config(
    config_type: type[ConfigType],
    command: str,
    arguments: Sequence[str] | argparse.Namespace | ConfigType,
    further_faults: Callable[[ConfigType], Iterable[str]] = lambda _: (),
) -> ConfigType:
    """The order of precedence is: default, ``--config`` files in order, what was given directly."""
    reader = _Reader(config_type)
    if isinstance(arguments, str):
        raise UserError("Give the arguments as a list of words, not as one string: shlex.split(...) makes one.")
    if isinstance(arguments, argparse.Namespace | Options):
        given = dict(vars(arguments))
    else:
        given = reader.collect_words(command, [str(word) for word in arguments])
    for path in kinds.several(kinds.INPUT_FILE).parse(given.pop("config", None) or []):
        reader.take_file(path)
    for name, value in given.items():
        reader.take(name, value)
    reader.inherit()
    config = config_type(**reader.values)
    _refuse([*reader.faults, *reader.absences(config), *config.faults(), *further_faults(config)])
    return config


def config_from(config_type: type[ConfigType], values: Mapping[str, Any], where: str = "") -> ConfigType:
    """A checked group of settings from stored values or keyword arguments."""
    reader = _Reader(config_type)
    for name, value in values.items():
        reader.take(name, value, where)
    config = config_type(**reader.values)
    _refuse([*reader.faults, *config.faults()])
    return config


def input_files(config: Options) -> list[tuple[str, str]]:
    """The files that a config reads, each after its flag."""
    return [
        (flag(name), path)
        for name, declared in options_of(type(config)).items()
        if declared.kind.is_input and (value := getattr(config, name))
        for path in ([value] if isinstance(value, str) else value)
    ]


def input_paths(config: Options) -> list[str]:
    return [path for _, path in input_files(config)]


def _refuse(faults: list[str]) -> None:
    if len(faults) == 1:
        raise UserError(faults[0])
    if faults:
        raise UserError(f"{len(faults)} faults in the arguments:" + "".join(f"\n  - {fault}" for fault in faults))


class _Reader(Generic[ConfigType]):
    def __init__(self, config_type: type[ConfigType]) -> None:
        self._type = config_type
        self._options = options_of(config_type)
        self._aliases = {_key(alias): name for name, declared in self._options.items() for alias in declared.aliases}
        self._unreadable: set[str] = set()
        self.values: dict[str, Any] = {}
        self.faults: list[str] = []

    def collect_words(self, command: str, words: list[str]) -> dict[str, Any]:
        namespace, leftover = build_parser(self._type, command).parse_known_args(
            with_switches_closed(self._type, words)
        )
        if self._type.positional and not any(word.startswith("-") for word in leftover):
            # argparse takes only the first run of paths, and leaves those that stand after a later flag.
            vars(namespace).setdefault(self._type.positional, []).extend(leftover)
            leftover = []
        unknown_flags = [word.partition("=")[0] for word in leftover if word.startswith("--")]
        for word in unknown_flags:
            self.faults.append(f"{word} is not a flag of {command}.{self._suggestion(_key(word), flag)}")
        if leftover and not unknown_flags:
            self.faults.append(f"{leftover[0]!r} belongs to no flag. See --help.")
        given = vars(namespace)
        for name in [name for name in given if name in self._type.unsupported]:
            self.faults.append(self._refusal(name))
            del given[name]
        return given

    def take_file(self, path: str) -> None:
        try:
            entries = read_argument_file(path)
        except UserError as error:
            self.faults.append(str(error))
            self._unreadable.update(self._options)
            return
        seen = set()
        for entry in entries:
            name = self._aliases.get(_key(entry.key), _key(entry.key))
            if name in seen:
                self.faults.append(f"{entry.where}: {entry.key} is set twice. Keep one.")
            seen.add(name)
            # Sockeye's args.yaml names the file that its own values came from.
            if name != "config":
                self.take(name, entry.value, entry.where)

    def take(self, name: str, value: Any, where: str = "") -> None:
        prefix = f"{where}: " if where else ""
        if name in self._type.unsupported:
            default = self._type.unsupported[name].default
            if value not in (None, []) and as_typed(value).lower() != as_typed(default).lower():
                self.faults.append(prefix + self._refusal(name))
        elif name not in self._options:
            self.faults.append(f"{prefix}{name!r} is not a setting.{self._suggestion(name, str)}")
        else:
            try:
                self.values[name] = self._parse(name, value)
            except ValueError as error:
                self.faults.append(f"{prefix}{flag(name)} {error}.")
                self._unreadable.add(name)

    def inherit(self) -> None:
        values, binding = self._type.inherited(self.values)
        for name, value in values.items():
            default = self._options[name].default if name in self._options else None
            given = self.values.get(name, default)
            self.take(name, value, "--finetune")
            if given != default:
                if name in binding and given != self.values[name]:
                    theirs = as_typed(self.values[name])
                    self.faults.append(f"{flag(name)} is {theirs} in the --finetune model, not {as_typed(given)}.")
                self.values[name] = given

    def absences(self, config: ConfigType) -> Iterator[str]:
        for name, declared in self._options.items():
            if declared.required and not getattr(config, name) and name not in self._unreadable:
                yield f"Give the {name}. See --help." if name == self._type.positional else f"{flag(name)} is required."
        for name, path in input_files(config):
            if not os.path.exists(path):
                yield f"{name}: there is no file {path}."
            elif os.path.isdir(path) and self._options[_key(name)].kind is not kinds.FILE_OR_FOLDER:
                yield f"{name}: {path} is a folder, not a file."

    def _parse(self, name: str, value: Any) -> Any:
        declared = self._options[name]
        if value is None or (declared.required and value == declared.default):
            return declared.default
        parsed = declared.kind.parse(value)
        if isinstance(parsed, tuple) and None in parsed and None not in declared.default:
            raise ValueError("needs a value on both sides")
        return parsed

    def _refusal(self, name: str) -> str:
        return f"{flag(name)} is not supported: this release has no {self._type.unsupported[name].feature}."

    def _suggestion(self, name: str, spell: Callable[[str], str]) -> str:
        longer = [known for known in self._options if known.startswith(name) or known.endswith("_" + name)]
        nearest = sorted(longer, key=len) or difflib.get_close_matches(name, self._options, n=1)
        return f" Did you mean {spell(nearest[0])}?" if nearest else " See --help."


def _key(word: str) -> str:
    return word.lstrip("-").replace("-", "_")
