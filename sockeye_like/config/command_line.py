"""The argparse front end of a config class. It only collects words; their meaning is in `reading`."""

import argparse
from typing import Any, NoReturn

from sockeye_like.config.kinds import SWITCH, TRUTHS
from sockeye_like.config.options import Option, Options, as_typed, flag, options_by_group, options_of
from sockeye_like.config.presets import presets
from sockeye_like.errors import UserError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


class _Formatter(argparse.HelpFormatter):
    def _format_args(self, action: argparse.Action, default_metavar: str) -> str:
        is_plain_switch = action.metavar == ""
        return "" if is_plain_switch else super()._format_args(action, default_metavar)


def build_parser(config_type: type[Options], command: str) -> argparse.ArgumentParser:
    parser = _Parser(
        prog=f"sockeye-like {command}",
        usage=f"%(prog)s {'PATH ... ' * bool(config_type.positional)}[--config FILE ...] [FLAG ...]",
        description=config_type.__doc__,
        epilog="A:B is a source:target or encoder:decoder pair; one value fills both. "
        "A switch takes 'false' to undo what an argument file set.",
        formatter_class=_Formatter,
        argument_default=argparse.SUPPRESS,
        # An abbreviation that works today would break when a flag is added.
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        action="extend",
        nargs="+",
        metavar="FILE",
        help="YAML files of flag values. Later files override earlier ones, and typed flags override all."
        + f" Presets go by name: {', '.join(presets())}." * (command == "train"),
    )
    for group, options in options_by_group(config_type).items():
        section = parser.add_argument_group(title_of(group)) if group is not config_type else parser
        for name, declared in options.items():
            if name == config_type.positional:
                section.add_argument(name, nargs="*", metavar=declared.kind.metavar, help=declared.help)
            else:
                section.add_argument(flag(name), *declared.aliases, dest=name, **_settings(declared))
    for name, unsupported in config_type.unsupported.items():
        parser.add_argument(flag(name), *unsupported.aliases, dest=name, nargs="*", help=argparse.SUPPRESS)
    return parser


def with_switches_closed(config_type: type[Options], words: list[str]) -> list[str]:
    """argparse would take the path in ``--quiet PATH`` for the switch's value."""
    options = options_of(config_type).items()
    switches = {word for name, one in options if one.kind is SWITCH for word in (flag(name), *one.aliases)}
    return [
        f"{word}=true" if config_type.positional and word in switches and following.lower() not in TRUTHS else word
        for word, following in zip(words, [*words[1:], ""], strict=False)
    ]


def title_of(group: type[Options]) -> str:
    return (group.__doc__ or "").splitlines()[0].rstrip(".")


def shown_default(declared: Option) -> str:
    """The default as help shows it, or nothing where there is none to tell."""
    if declared.required:
        return "required"
    if declared.default is False or declared.default in (None, (), (None, None)):
        return ""
    return " ".join(map(as_typed, declared.default)) if declared.kind.nargs == "+" else as_typed(declared.default)


def _settings(declared: Option) -> dict[str, Any]:
    default = shown_default(declared)
    ending = " Required." if declared.required else f" Default: {default}." if default else ""
    return {
        "help": (declared.help + ending).replace("%", "%%"),
        "metavar": "" if declared.default is False else declared.kind.metavar,
        "nargs": declared.kind.nargs,
        "const": declared.kind.alone,
    }
