import pytest
import torch

from sockeye_like import Metric, load
from sockeye_like.train import main
from test.helpers.processes import succeed
from test.helpers.runs import SCRIPTED, assert_same_run, scripted

pytestmark = pytest.mark.eager


def mean_of(run, checkpoints):
    files = [run.weights(f"params.{number:05d}") for number in checkpoints]
    return {name: sum(file[name] for file in files) / len(files) for name in files[0]}


@pytest.fixture
def six(run):
    """Six checkpoints whose TER is made up."""
    run.train("--max-updates 6 --checkpoint-interval 1")
    lines = [f"{number}\tdiverged=False\tter-val={ter}\n" for number, ter in enumerate([9, 4, 8, 7, 2, 3], 1)]
    (run.folder / "metrics").write_text("".join(lines))
    return run


@pytest.mark.parametrize(("strategy", "chosen"), [("best", [5, 6]), ("last", [4, 5]), ("lifespan", [2, 5])])
def test_a_folder(command, six, strategy, chosen):
    before = six.weights("params.00006")
    line = f"average {six.folder} -n 2 --metric ter --strategy {strategy} -o {six.folder}/params.best"
    assert command(line).status == 0
    torch.testing.assert_close(six.weights("params.best"), mean_of(six, chosen))
    torch.testing.assert_close(six.weights("params.00006"), before)
    assert len(load(six.folder).translate(["a"])) == 1


def test_files(command, six):
    assert command(f"average {six.folder}/params.00001 {six.folder}/params.00004 -o {six.folder}/mean").status == 0
    torch.testing.assert_close(six.weights("mean"), mean_of(six, [1, 4]))


def test_refusals(command, six, trained):
    (six.folder / "params.00002").unlink()
    first = f"{six.folder}/params.00001"
    for words, named in {
        f"{six.folder} -n 3 --metric ter": "params.00002",
        f"{six.folder} --metric bleu": "bleu",
        f"{first} {trained.folder}/params.best": f"{trained.folder}/params",
        f"{first} {six.folder}/config": f"{six.folder}/config",
        f"{first} -o {first}": f"--output {first}",
        "": "inputs",
    }.items():
        result = command(f"average -o {six.folder}/mean {words}")
        assert named in result.error and not (six.folder / "mean").exists()


@pytest.mark.parametrize(("score", "best"), [(10, "params.average"), (9, "params.00002")])
def test_average_best_becomes_params_best_when_it_is_better(run, score, best):
    flags = f"{SCRIPTED} --max-updates 6 --average-best 3 --keep-last-params 1"
    state = run.train(flags, metrics=scripted(1, 9, 5, 6, 2, 3, score))
    assert str((run.folder / "params.best").readlink()) == best and run.checkpoints_kept() == [2, 3, 4, 6]
    assert (state.best_checkpoint, state.average_metric) == (2, 10 if score == 10 else None)
    torch.testing.assert_close(run.weights("params.average"), mean_of(run, [2, 3, 4]))


def test_average_best_does_not_disturb_a_resume(run):
    unbroken, flags = run.beside("unbroken"), "--decode-and-evaluate 1 --optimized-metric flat --max-updates"
    unbroken.train(f"{flags} 20", metrics=[Metric("flat", lambda *_: 1)])
    scores = iter([1, 1, 1, 2])
    assert run.train(f"{flags} 12 --average-best 2", metrics=[Metric("flat", lambda *_: next(scores))]).average_metric
    run.train(f"{flags} 20", metrics=[Metric("flat", lambda *_: 1)])
    assert_same_run(run, unbroken)


@pytest.mark.long
def test_average_best_on_two_workers_validates_the_average(run, command):
    succeed(2, main, run.words("--max-updates 10 --average-best 2"))
    logged = float(run.log.split("params.00002 has perplexity ")[1].split(",")[0])
    (run.folder / "params.average").replace(run.folder / "params.best")
    sources, targets = ((run.corpus / f"val.{side}").read_text().splitlines() for side in ("src", "trg"))
    total = sum(load(run.folder).score(sources, targets, length_penalty_alpha=0))
    assert logged == pytest.approx(torch.e ** (total / sum(len(line.split()) + 1 for line in targets)), rel=1e-5)
