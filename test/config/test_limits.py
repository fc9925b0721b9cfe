"""Sizes far past real use are refused at once, and lack of memory in decoding is explained."""

from types import SimpleNamespace

import pytest
import torch

from docs.flag_reference import COMMANDS
from sockeye_like import RunFailed, UserError, load
from sockeye_like.config.kinds import LIMITS
from sockeye_like.config.options import flag
from sockeye_like.config.reading import Reader
from sockeye_like.inference.text.torch_engine import TorchEngine


def test_each_limit_is_that_of_a_flag():
    assert LIMITS.keys() <= {name for flags in COMMANDS.values() for name in flags.options}


@pytest.mark.parametrize("command", COMMANDS)
def test_no_count_can_overflow(command):
    for name, declared in COMMANDS[command].options.items():
        if declared.kind.metavar.partition("[")[0] == "N" and name != "seed":
            (reader := Reader(COMMANDS[command])).take_values({name: 10**30})
            with pytest.raises(UserError, match=flag(name)):
                reader.refuse_errors()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-layers 100000", "--num-layers .*2,000"),
        ("--max-seq-len 1000000000", "--max-seq-len .*1,000,000,? "),
        ("--initial-learning-rate 1e300", "--initial-learning-rate"),
        ("--num-layers 2000 --transformer-model-size 65536", "128,0.. GB"),
    ],
)
def test_in_training(run, flags, message):
    with pytest.raises(UserError, match=message):
        run.train(flags)
    assert not run.folder.exists()


@pytest.mark.parametrize("flags", ["--beam-size 1000000", "--length-penalty-alpha 1000"])
def test_in_decoding(command, flags):
    result = command(f"translate -m unread {flags}")
    assert result.status == 2 and flags.split()[0] in result.err


def test_the_largest_penalty_still_gives_a_score(trained):
    ((best,),) = load(trained.folder).nbest(["a b"], 1, length_penalty_alpha=20, max_output_length=20)
    assert 0 < best.score < 1


def test_a_search_that_cannot_fit_is_refused(trained, monkeypatch):
    model = load(trained.folder)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1_000_000))
    assert model.translate(["a b"]) == ["B A"]
    with pytest.raises(UserError, match="--batch-size.*--beam-size"):
        model.translate(["a b"], beam_size=10_000)


def test_running_out_of_memory_is_explained(trained, monkeypatch):
    for method in ("search", "log_probabilities"):
        monkeypatch.setattr(TorchEngine, method, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunFailed, match="memory.*decoding"):
        load(trained.folder).translate(["a"])
    with pytest.raises(RunFailed, match="memory.*scoring"):
        load(trained.folder).score(["a"], ["A"])
