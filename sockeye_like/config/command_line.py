"""The flags of a command, and their argparse front end. It only collects words; `reading` gives them meaning."""

import argparse
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, Generic, NoReturn, TypeVar

from sockeye_like.compat.flags import spelled_out
from sockeye_like.config import kinds
from sockeye_like.config.argument_files import presets
from sockeye_like.config.command import CommandSettings
from sockeye_like.config.options import Option, Options, as_typed, flag, options_of
from sockeye_like.core.errors import UserError

Settings = TypeVar("Settings", bound=Options)


class Flags(Generic[Settings]):
    """The flags of a command. Where its settings depend on ``--task``, they are those of all tasks."""

    def __init__(self, types: type[Settings] | Mapping[str, type[Settings]]) -> None:
        self.types = types if isinstance(types, Mapping) else {"": types}
        self.options = {name: option for kind in self.types.values() for name, option in options_of(kind).items()}
        if "" not in self.types:
            self.options["task"] = dataclasses.replace(self.options["task"], kind=kinds.choice(*self.types))
        first = next(iter(self.types.values()))
        command = first if issubclass(first, CommandSettings) else CommandSettings
        self.description, self.positional = command.description or first.__doc__, command.positional
        self.unsupported = command.unsupported
        commands = [kind for kind in self.types.values() if issubclass(kind, CommandSettings)]
        titles = [title for kind in commands for title in kind.common]
        common = {title: names.split() for kind in commands for title, names in kind.common.items()}
        # Each task's data comes before what all share.
        self.common = dict(sorted(common.items(), key=lambda item: titles.count(item[0]) == len(commands)))

    def tasks_with(self, name: str) -> list[str]:
        return [task for task, kind in self.types.items() if name in options_of(kind) and not _excludes(kind, name)]

    def sections(self) -> dict[str, dict[str, Option]]:
        """The flags by the title of their group, or by "" outside any group. What all tasks share comes last."""
        titles: dict[str, str] = {}
        for kind in self.types.values():
            for title, name in _titled(kind, ""):
                titles.setdefault(name, title)
        sections: dict[str, dict[str, Option]] = {"": {}}
        for name, title in titles.items():
            sections.setdefault(title, {})[name] = self.options[name]

        def is_shared(title: str) -> bool:
            names = sections[title].keys()
            return bool(title) and all(names <= options_of(kind).keys() for kind in self.types.values())

        return {title: sections[title] for title in sorted(sections, key=is_shared)}

    def help_sections(self, topic: str | None) -> dict[str, dict[str, Option]]:
        """The flags whose title, name or help mentions `topic`. Without a topic, the common flags."""
        if not topic and self.common:
            return {title: {name: self.options[name] for name in names} for title, names in self.common.items()}
        if not topic or topic == "all":
            return self.sections()
        word = _plain(topic)
        found = {
            title: {name: option for name, option in options.items() if word in _plain(f"{title} {name} {option.help}")}
            for title, options in self.sections().items()
        }
        if not any(found.values()):
            raise UserError(f"No flag mentions {topic!r}. See --help all.")
        return found


def _plain(text: str) -> str:
    return re.sub(r"[-_]", " ", text).casefold().strip()


def _excludes(kind: type[Options], name: str) -> bool:
    return issubclass(kind, CommandSettings) and name in kind.excluded


def _titled(kind: type[Options], title: str) -> Iterator[tuple[str, str]]:
    """Each setting under the title of its group. What a subclass adds comes before what it inherits."""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in dict.fromkeys(name for base in kind.__mro__ for name in inspect.get_annotations(base)):
        metadata = fields[name].metadata if name in fields else {}
        if "option" in metadata:
            yield title, name
        elif inner := metadata.get("group"):
            yield from _titled(inner, inner.__doc__.splitlines()[0].rstrip("."))


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        # argparse's own pattern knows only plain numbers, and takes -5:20 or -1e-3 for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class _Formatter(argparse.HelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        is_plain_switch = action.metavar == ""
        return "" if is_plain_switch else super()._format_args(action, default_metavar)

    def _split_lines(self, text: str, width: int) -> list[str]:
        # The name of a flag or a preset must stay whole to be copied.
        return textwrap.wrap(text, width, break_on_hyphens=False)


def collect_words(flags: Flags[Any], command: str, words: list[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """For each flag, all the values that followed it, however often it stands; and the words that fit no flag."""
    known = {word for name, declared in flags.options.items() for word in (flag(name), *declared.aliases)}
    words = [word if word.partition("=")[0] in known else spelled_out(word, command) for word in words]
    parser = _build_parser(flags, command, flags.sections())
    for name, unsupported in flags.unsupported.items():
        parser.add_argument(flag(name), *unsupported.aliases, dest=name, nargs="*", help=argparse.SUPPRESS)
    namespace, leftover = parser.parse_known_args(_with_switches_closed(flags, words))
    if flags.positional and not any(word.startswith("-") for word in leftover):
        # argparse takes only the first run of paths, and leaves those that stand after a later flag.
        vars(namespace).setdefault(flags.positional, []).extend(leftover)
        leftover = []
    return vars(namespace), leftover


def _build_parser(
    flags: Flags[Any], command: str, sections: Mapping[str, Mapping[str, Option]]
) -> argparse.ArgumentParser:
    class ShowHelp(argparse.Action):
        def __call__(self, parser: argparse.ArgumentParser, _: object, topic: Any, option: object = None) -> NoReturn:
            _build_parser(flags, command, flags.help_sections(topic)).print_help()
            parser.exit()

    parser = _Parser(
        prog=f"sockeye-like {command}",
        usage=f"%(prog)s {_positional_usage(flags)}[--config FILE ...] [FLAG ...]",
        description=flags.description,
        epilog="A:B is a source:target or encoder:decoder pair; one value fills both. "
        "A switch takes 'false' to undo what an argument file set. A list that is given twice adds up.",
        formatter_class=_Formatter,
        argument_default=argparse.SUPPRESS,
        # argparse would abbreviate our own flags too, which breaks when one is added.
        allow_abbrev=False,
        add_help=False,
    )
    shown = f"the common flags. '--help all' shows all {len(flags.options)}," if flags.common else "all flags,"
    helping = f"Show {shown} and '--help WORD' those that mention WORD."
    parser.add_argument("-h", "--help", action=ShowHelp, nargs="?", metavar="WORD", help=helping)
    parser.add_argument(
        "--config",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="YAML files of flag values. Later files override earlier ones, and typed flags override all."
        + (f" Presets go by name: {', '.join(presets())}." if command == "train" else ""),
    )
    for title, options in sections.items():
        section = parser.add_argument_group(title) if title else parser
        for name, declared in options.items():
            if name == flags.positional:
                section.add_argument(name, nargs="*", metavar=declared.kind.metavar, help=declared.help)
            else:
                section.add_argument(flag(name), *declared.aliases, dest=name, **_argument(name, declared))
    return parser


def _positional_usage(flags: Flags[Any]) -> str:
    if not flags.positional:
        return ""
    kind = flags.options[flags.positional].kind
    return f"{kind.metavar} " if kind.metavar.startswith("{") else f"{kind.metavar} ... "


def _with_switches_closed(flags: Flags[Any], words: list[str]) -> list[str]:
    """Write ``--quiet PATH`` as ``--quiet=true PATH``, or argparse would take the path for the switch's value."""
    names = [name for name, declared in flags.options.items() if declared.kind is kinds.SWITCH]
    switches = {word for name in names for word in (flag(name), *flags.options[name].aliases)}
    return [
        f"{word}=true" if flags.positional and word in switches and following.lower() not in kinds.TRUTHS else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def shown_default(declared: Option) -> str:
    """The default as help shows it, or nothing where there is none to tell."""
    if declared.required:
        return "required"
    if declared.default is False or declared.default in (None, (), (None, None)):
        return ""
    return " ".join(map(as_typed, declared.default)) if declared.kind.nargs == "+" else as_typed(declared.default)


def _argument(name: str, declared: Option) -> dict[str, Any]:
    default = shown_default(declared)
    ending = " Required." if declared.required else f" Default: {default}." if default else ""
    return {
        "action": "extend" if declared.kind.nargs == "+" else "append",
        "help": (declared.help + ending + kinds.limit_sentence(name)).replace("%", "%%"),
        "metavar": "" if declared.default is False else declared.kind.metavar,
        "nargs": declared.kind.nargs,
        "const": declared.kind.alone,
    }
