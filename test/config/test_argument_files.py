import logging

import pytest

from sockeye_like import UserError
from sockeye_like.config.argument_files import MAX_BYTES, read_argument_file
from sockeye_like.config.options import flat_values
from sockeye_like.tasks.arguments import read_train_settings

TEXT = "# größer\ninitial-learning-rate: 1e-3\nnum_layers: 6:2\noptimizer_betas: [0.9, 0.98]\namp: yes\nseed: 010\n"


@pytest.fixture
def read(corpus, tmp_path):
    def read(content):
        path = tmp_path / "arguments.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        files = [word for flag in ("-s", "-t", "-vs", "-vt") for word in (flag, corpus / "val.src")]
        return read_train_settings([*files, "-o", "model", "--config", path])

    return read


def test_values_mean_what_they_would_on_the_command_line(read):
    values = flat_values(read(TEXT))
    names = "initial_learning_rate", "num_layers", "optimizer_betas", "amp", "seed"
    assert [values[name] for name in names] == [0.001, (6, 2), (0.9, 0.98), True, 10]


@pytest.mark.parametrize(
    "saved", [TEXT.encode("utf-8-sig"), TEXT.encode("utf-16"), TEXT.replace("\n", "\r\n"), f"---\n{TEXT.strip()}"]
)
def test_as_editors_save_it(read, saved):
    assert read(saved) == read(TEXT)


def test_a_file_that_names_another_is_told_that_it_is_not_read(read):
    ((level, line),) = read("seed: 2\nconfig: translation/base").notices
    assert level == logging.WARNING and "line 2: config" in line


def test_a_null_leaves_the_default(read):
    assert read("{}") == read("seed: null\nmax_updates:\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nbatch_sise: 3", "line 2.*batch_sise.*batch_size"),
        ("seed: 1\nseed: 2", "line 2.*seed"),
        ("batch_size: 1\nbatch-size: 2", "line 2.*batch-size"),
        ("optimizer:\n  name: adam", "line 1.*nested"),
        ("num_layers: [2, null]", "line 1.*--num-layers"),
        ("seed: 1\n\tamp: true", "line 2.*YAML"),
        ("seed: 1\namp:true\n\n", "line 2.*YAML"),
        ("prompt: {source}", "line 1.*single quotes"),
        ('prompt: "\\U99999999"', "escape"),
        ('params: "runs\\new"', r"line 1: --params .*'runs\\new'"),
        ("target_lang:\n- de\n-\n", "line 1: --target-lang .*empty"),
        ("", "arguments.yaml"),
        ("--seed 1", "name: value"),
        ("deepspeed_fp16: true", "line 1.*--deepspeed-fp16"),
        ("seed: !!python/object/apply:os.getpid []", "line 1.*--seed"),
        (TEXT.encode("cp1252"), "arguments.yaml.*UTF-8"),
        pytest.param("#" * MAX_BYTES + "\n", "256 KiB", id="large"),
        pytest.param("seed: " + "[" * 100_000, "8 deep", id="deep"),
        pytest.param("a: &a [1]\nb: &b [*a, *a]\nc: [*b, *b]", "line 2.*nested", id="aliases"),
    ],
)
def test_refusals(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_an_emoji_as_json_spells_it(text_file):
    assert read_argument_file(str(text_file('{"prompt": "\\ud83d\\ude00"}')))[0].value == "😀"


def test_thousands_of_settings_are_refused_at_once(text_file):
    with pytest.raises(UserError, match="1,000"):
        read_argument_file(str(text_file("sede: 1\n" * 1001)))
