"""What follows from ``requires=``: a note, an error, or an earlier layer's value giving way."""

import random
from dataclasses import dataclass

import pytest

from docs.flag_reference import COMMANDS, applicability
from sockeye_like import UserError
from sockeye_like.config import kinds
from sockeye_like.config.command_line import Flags
from sockeye_like.config.options import (
    Options,
    Origin,
    Source,
    flag,
    flat_values,
    group,
    nested,
    not_using,
    option,
    options_of,
    requirements_of,
    strictly,
    using,
)
from sockeye_like.config.reading import Reader

TYPES = [kind for flags in COMMANDS.values() for kind in flags.types.values()]


@dataclass(frozen=True, kw_only=True)
class Inner(Options):
    """Inner."""

    # It is declared before the setting that it requires, and must still give way after it.
    level: int = option(1, kinds.integer(), "", requires=strictly(using("fast")))
    fast: bool = option(False, kinds.SWITCH, "")
    hint: int = option(1, kinds.integer(), "", requires=using("fast"))
    firm: int = option(1, kinds.integer(), "", requires=strictly(using("fast"), gives_way=False))


@dataclass(frozen=True, kw_only=True)
class Outer(Options):
    exact: bool = option(False, kinds.SWITCH, "")
    inner: Inner = group(Inner)

    requirements = {"fast": strictly(not_using("exact"))}


def read(*layers, kind=Outer):
    reader = Reader(Flags(kind))
    for layer in layers:
        reader.take_values(layer)
    return reader.finish(checks_presence=False)


def test_a_setting_without_effect_gets_a_note_even_at_its_default():
    assert read().notes() == read({"hint": 2, "fast": True}).notes() == []
    for value in (1, 2):
        (note,) = read({"hint": value}).notes()
        assert "--hint" in note and "--fast" in note


def test_a_strict_requirement_refuses_all_but_the_default():
    assert read({"level": 1}).notes() == []
    for layers in ([{"level": 2}], [{"level": 2, "fast": False}], [{"fast": False}, {"level": 2}]):
        with pytest.raises(UserError, match="--fast.*--level"):
            read(*layers)


def test_a_value_gives_way_to_a_later_layer_and_so_does_what_requires_it():
    assert read({"fast": True, "level": 2}, {"exact": True}) == read({"exact": True})
    assert read({"fast": True}, {"level": 2}, {"exact": True}) == read({"exact": True})
    with pytest.raises(UserError, match="--firm"):
        read({"fast": True, "firm": 2}, {"fast": False})


def test_the_reference_says_when_a_flag_applies():
    requirements = requirements_of(Outer)
    assert applicability({"": requirements["level"]}) == "needs --fast"
    assert applicability({"a": requirements["hint"], "b": []}) == "only with --fast (a)"


@pytest.mark.parametrize("kind", TYPES, ids=lambda kind: kind.__name__)
def test_each_requirement_reads_only_settings_that_its_command_has(kind):
    declared = options_of(kind)
    defaults = {name: setting.default for name, setting in declared.items()}
    for name, requirements in requirements_of(kind).items():
        assert {decider for requirement in requirements for decider in requirement.deciders} <= declared.keys()
        if requirements:
            changed = "text" if isinstance(defaults[name], str) else (7,) if defaults[name] == () else 7
            settings = nested(kind, defaults | {name: changed}, {name: Origin(Source.TYPED)})
            # A test that reads a setting which the group lacks would raise here.
            assert dict([*settings.unmet(strict=True), *settings.unmet(strict=False)]).keys() <= {name}


def test_no_table_of_requirements_misspells_a_name():
    def groups(kind):
        yield kind
        for subclass in kind.__subclasses__():
            yield from groups(subclass)

    keys = {key for kind in groups(Options) if kind.__module__.startswith("sockeye_like") for key in kind.requirements}
    names = {name for key in keys for name in ([key] if isinstance(key, str) else key)}
    assert names and names <= {name for kind in TYPES for name in options_of(kind)}


SUBWORDS = {"subword": ["bpe", "none"], "subword_model": ["file"], "subword_vocab_size": [99]}
TEXT = {"source": "s", "target": "t", "validation_size": 9}
SPEECH = {"task": "speech", "manifest": "m", "validation_size": 9}
#: Settings that constrain each other: the command, what it needs besides, and values to draw
CLUSTERS = {
    "precision": ("train", TEXT, {"amp": [True, False], "apex_amp": [True, False], "amp_level": ["O1", "O2"]}),
    "subwords": ("train", TEXT, SUBWORDS | {"byte_fallback": [True], "source_factors": ["file"]}),
    "units": ("train", SPEECH, SUBWORDS | {"units": ["char", "word"]}),
    "batches": ("train", SPEECH, {"batch_type": ["sentence", "word"], "batch_size": [4], "batch_frames": [99]}),
    "objective": (
        "train",
        SPEECH,
        {"objective": ["ctc", "attention"], "ctc_weight": [0, 0.5], "r_drop": [1], "chunk_frames": [0, 16]}
        | {"chunk_jitter": [4], "feature_normalization": ["level"]},
    ),
    "search": ("translate", {}, {"greedy": [True, False], "beam_size": [1, 3], "sample": [0], "top_p": [0.5]}),
}


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_random_layers_resolve_by_the_rules(cluster):
    command, data, choices = CLUSTERS[cluster]
    types, numbers, outcomes = COMMANDS[command].types, random.Random(0), set()
    for _ in range(100):
        layers = [
            {name: numbers.choice(choices[name]) for name in numbers.sample(list(choices), numbers.randint(1, 2))}
            for _ in range(numbers.randint(1, 3))
        ]
        reader = Reader(Flags(types))
        for layer in (data, *layers):
            reader.take_values(layer)
        asked = dict(reader.values)
        try:
            settings = reader.finish(checks_presence=False)
        except UserError as error:
            assert any(flag(name) in str(error) for layer in layers for name in layer), layers
            outcomes.add("refused")
            continue
        values, declared = flat_values(settings), options_of(type(settings))
        left_out = {name for name in choices if values[name] != asked[name]}
        # Only an earlier layer's value gives way, to its default, and never in silence.
        assert not left_out & layers[-1].keys(), layers
        assert all(values[name] == declared[name].default for name in left_out), layers
        assert {line.split()[0] for _, line in settings.notices} == set(map(flag, left_out)), layers
        # What remains could have been typed at once.
        assert read(data | {name: values[name] for name in choices}, kind=types) == settings, layers
        outcomes.add("gave way" if left_out else "taken")
    assert outcomes == {"refused", "gave way", "taken"}
