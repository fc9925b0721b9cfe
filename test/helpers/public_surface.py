"""Lists what programs may rely on, a line for each fact. ``python -m test.public_surface`` prints it."""

import inspect
import re

import sockeye_like
import sockeye_like.train
from docs.flag_reference import COMMANDS
from sockeye_like.config.argument_files import presets
from sockeye_like.config.options import as_typed, flag
from sockeye_like.serving import libretranslate, openai_audio
from sockeye_like.serving.gate import Gate
from sockeye_like.serving.options import KEY_VARIABLE, ServeSettings
from sockeye_like.serving.server import Server


def of_function(name, function):
    yield f"{name}()"
    for place, parameter in enumerate(
        one for one in inspect.signature(function).parameters.values() if one.name != "self"
    ):
        plain = parameter.replace(annotation=parameter.empty)
        yield f"{name}({plain})" + f" at {place}" * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)


def of_class(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__bases__ if issubclass(base, BaseException))
    yield from (f"{name}.{attribute}" for attribute in inspect.get_annotations(kind))
    if name in ("Loss", "Metric", "Trainer"):
        yield from of_function(name, kind)
    for member, value in vars(kind).items():
        if isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) and not member.startswith("_"):
            yield from of_function(f"{name}.{member}", value)


def of_command(command, flags):
    for name, declared in flags.options.items():
        spelling = "PATH" if name == flags.positional else flag(name)
        for own in [spelling, flag(declared.former)] if declared.former else [spelling]:
            yield f"{command} {own} = {'required' if declared.required else as_typed(declared.default)}".strip()
        yield from (f"{command} {spelling} or {alias}" for alias in declared.aliases)
        if choices := re.match(r"\{(.*?)\}", declared.kind.metavar):
            yield from (f"{command} {spelling} {choice}" for choice in choices[1].split(","))


def of_server():
    fields = {"/translate": libretranslate.FIELDS, "/v1/audio/transcriptions": openai_audio.FIELDS}
    for route in Server(ServeSettings(), "").app.routes:
        for method in route.methods:
            yield f"serve {method} {route.path}"
            yield from (f"serve {method} {route.path} {field}" for field in fields.get(route.path, ()))
    yield from (f"serve POST /translate format {name}" for name in libretranslate.FORMATS)
    yield from (f"serve POST /v1/audio/transcriptions response_format {name}" for name in openai_audio.FORMATS)
    metrics = (one.name for one in Gate("", 1).registry.collect() if one.name.startswith("sockeye_like"))
    yield from (f"serve GET /metrics {name}" for name in metrics)
    yield f"serve ${KEY_VARIABLE}"


def facts():
    """The fields of TrainConfig are the flags of train."""
    for module in (sockeye_like, sockeye_like.train):
        for name in module.__all__:
            yield f"from {module.__name__} import {name}"
            value = getattr(module, name)
            if inspect.isfunction(value):
                yield from of_function(name, value)
            elif inspect.isclass(value) and name != "TrainConfig":
                yield from of_class(name, value)
    for command in COMMANDS.items():
        yield from of_command(*command)
    yield from (f"train --config {name}" for name in presets())
    yield from of_server()


if __name__ == "__main__":
    print(*sorted(facts()), sep="\n")
