"""What README.md and docs/ promise to programs. ``python -m test.helpers.public_surface`` prints it.

A line is ``subject: fact | fact``, and commands that agree on a flag share one. Positional parameters show their place.
"""

import inspect
import re
from collections import defaultdict

import torch

import sockeye_like
import sockeye_like.train
from docs.flag_reference import COMMANDS
from sockeye_like.config.argument_files import presets
from sockeye_like.config.options import as_typed, flag
from sockeye_like.serving import libretranslate, openai_audio
from sockeye_like.serving.gate import Gate
from sockeye_like.serving.options import KEY_VARIABLE, ServeSettings
from sockeye_like.serving.server import Server
from test.helpers import ROOT


def of_function(name, function, shows):
    yield f"{name}()", "callable"
    parameters = [parameter for key, parameter in inspect.signature(function).parameters.items() if key != "self"]
    for place, parameter in enumerate(parameters):
        plain = str(parameter.replace(annotation=parameter.empty))
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            # An example may pass it without its name. A required one may get a default.
            yield f"{name}()", f"{parameter.name} at {place}"
            if parameter.default is not parameter.empty:
                yield f"{name}()", plain
        elif parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name}()", plain.removesuffix(parameter.name)
        elif shows(parameter.name):
            yield f"{name}()", plain


def of_class(name, kind, shows):
    yield from ((name, f"is a {base.__name__}") for base in kind.__bases__ if issubclass(base, BaseException))
    if name in ("Loss", "Metric", "Trainer"):
        yield from of_function(name, kind, shows)
    members = {member: value for member, value in vars(kind).items() if not member.startswith("_")}
    properties = [member for member, value in members.items() if isinstance(value, property)]
    fields = [field for base in reversed(kind.__mro__) for field in inspect.get_annotations(base)]
    yield from ((name, member) for member in filter(shows, [*fields, *properties]))
    for member, value in members.items():
        if inspect.isfunction(value) and shows(member):
            yield from of_function(f"{name}.{member}", value, shows)


def of_package(shows):
    """python.md calls all these names public. The fields of TrainConfig are the flags of train."""
    for module in (sockeye_like, sockeye_like.train):
        for name in module.__all__:
            yield f"from {module.__name__} import", name
            if inspect.isfunction(value := getattr(module, name)):
                yield from of_function(name, value, shows)
            elif inspect.isclass(value) and name != "TrainConfig":
                yield from of_class(name, value, shows)


def of_commands():
    """flags.md shows every flag."""
    for command, flags in COMMANDS.items():
        for name, declared in flags.options.items():
            subject = f"{command} {'PATH' if name == flags.positional else flag(name)}"
            yield subject, "required" if declared.required else f"default {as_typed(declared.default)}".strip()
            choices = re.match(r"\{(.*?)\}", declared.kind.metavar)
            yield from ((subject, word) for word in [*declared.aliases, *(choices[1].split(",") if choices else ())])


def of_server(shows):
    metrics = [metric.name for metric in Gate("", 1).registry.collect()]
    words = {
        "/translate": [*libretranslate.FIELDS, *libretranslate.FORMATS],
        "/v1/audio/transcriptions": [*openai_audio.FIELDS, *openai_audio.FORMATS],
        "/metrics": [name for name in metrics if name.startswith("sockeye_like")],
    }
    for route in Server(ServeSettings(), "", torch.device("cpu")).app.routes:
        if shows(route.path):
            shown = sorted(route.methods) + sorted(filter(shows, words.get(route.path, ())))
            yield from ((f"serve {route.path}", fact) for fact in shown)
    yield "serve environment", KEY_VARIABLE


def facts(shows=lambda name: True):
    """Pairs of a subject and a fact, for the names that pass `shows`."""
    named_presets = (("train --config", name) for name in presets() if shows(name))
    return [*of_package(shows), *of_commands(), *named_presets, *of_server(shows)]


def documented_facts():
    """A name counts as shown where it stands in a page's code."""
    text = "\n".join(path.read_text() for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    code = "\n".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.DOTALL))
    # Prometheus appends an ending to a counter's name.
    return facts(lambda name: re.search(rf"(?<![\w-]){re.escape(name)}(_total)?(?![\w-])", code))


def as_lines(pairs):
    by_subject, sharing = defaultdict(list), defaultdict(list)
    for subject, fact in pairs:
        by_subject[subject].append(fact)
    for subject, listed in by_subject.items():
        first, space, rest = subject.partition(" ")
        sharing[f"{space}{rest}: {' | '.join(listed)}"].append(first)
    return sorted(",".join(firsts) + rest for rest, firsts in sharing.items())


def from_lines(lines):
    for line in lines:
        subjects, listed = line.split(": ", 1)
        firsts, space, rest = subjects.partition(" ")
        yield from ((first + space + rest, fact) for first in firsts.split(",") for fact in listed.split(" | "))


if __name__ == "__main__":
    print(*as_lines(documented_facts()), sep="\n")
