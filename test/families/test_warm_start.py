import json
import re
import shlex
import shutil

import pytest
import torch

from sockeye_like import Metric, UserError, load
from sockeye_like.families.options import StartOptions
from sockeye_like.families.warm_start import adapt
from sockeye_like.train import main, train
from test.helpers.processes import succeed
from test.helpers.runs import assert_same_run, contents
from test.helpers.sockeye_models import BEAM, MODEL, SOURCES
from test.helpers.text_runs import words_without_shape


def tokens(folder):
    return list(json.loads((folder / "vocab.trg.0.json").read_text()))


def test_the_start_is_validated_first_and_stays_best_if_training_harms(run, trained):
    before = contents(trained.folder)
    state = train(
        words_without_shape(
            run,
            f"--finetune {trained.folder} --initial-learning-rate 0.02 --max-checkpoints 1",
        )
    )
    assert run.column("updates") == [0, 5] and state.best_checkpoint == 1 and contents(trained.folder) == before
    torch.testing.assert_close(run.weights("params.best"), trained.weights("params.best"), rtol=0, atol=0)


def test_new_tokens_keep_every_old_row_and_the_run_resumes(run, trained, text_file):
    data = f"-s {text_file('a z' + chr(10) + 'b', 's')} -t {text_file('Z A' + chr(10) + 'B', 't')}"
    flags, unbroken = (
        f"{data} --finetune {trained.folder} --extend-vocab --keep-optimizer-state",
        run.beside("unbroken"),
    )
    train(words_without_shape(unbroken, f"{flags} --max-updates 6"))
    train(words_without_shape(run, f"{flags} --max-updates 2"))
    train(["--config", f"{run.folder}/args.yaml", "--max-updates", "6"])
    assert_same_run(run, unbroken)
    old = tokens(trained.folder)
    assert tokens(run.folder)[: len(old) + 2] == [*old, "z", "Z"]
    first = run.weights("params.00000")
    assert all(torch.equal(first[name][: len(rows)], rows) for name, rows in trained.weights("params.best").items())
    assert torch.load(run.states()[-1])["learner"]["moments"][0]["step"] == 506


def test_from_sockeyes_folder_file_and_names(run):
    train(
        words_without_shape(run, f"--finetune {MODEL} --max-updates 1 --fixed-param-names 'decoder.layers.0.ff.ff1.*'")
    )
    assert load(run.folder, checkpoint=1).translate(SOURCES) == BEAM
    first, last = run.weights("params.00000"), run.weights()
    same = {name for name in first if torch.equal(first[name], last[name]) and "positions" not in name}
    assert same == {f"decoder.layers.0.feed_forward.expand.{part}" for part in ("weight", "bias")}
    other = run.beside("by params")
    shape = (
        f"--transformer-attention-heads 2:4 --transformer-feed-forward-use-glu --source-vocab {MODEL}/vocab.src.0.json"
    )
    other.train(
        f"-p {MODEL}/params.best {shape} --max-seq-len {len(first['encoder.positions.weight']) - 1} --max-updates 1"
    )
    torch.testing.assert_close(other.weights("params.00000"), first)


STILL_TRAINED = {
    "all_except_decoder": lambda name: name.startswith("decoder."),
    "all_except_outer_layers": lambda name: ".layers.0." in name or ".layers.2." in name,
    "all_except_embeddings": lambda name: "embedding" in name,
    "all_except_output_proj": lambda name: name.startswith("output"),
    "all_except_feed_forward": lambda name: ".expand." in name or ".contract." in name,
    "encoder_and_source_embeddings": lambda name: not name.startswith(("encoder", "source")),
    "encoder_half_and_source_embeddings": lambda name: not name.startswith(("encoder.layers.0", "source")),
}


@pytest.mark.parametrize("strategy", STILL_TRAINED)
def test_frozen_weights_stay_bit_equal(run, strategy):
    half = "--amp --amp-dtype bfloat16 --amp-level O2 --ema-decay 0.9 --optimizer muon --weight-decay 0.1"
    run.train(f"--num-layers 3 --weight-tying-type none {half} --fixed-param-strategy {strategy} --max-updates 2")
    first, last = run.weights("params.00000"), run.weights()
    moved = {name for name in first if not torch.equal(first[name], last[name])}
    assert moved == {name for name in first if STILL_TRAINED[strategy](name) and "positions" not in name}


@pytest.mark.long
@pytest.mark.parametrize("freezing", ["--lhuc all", "--fixed-param-strategy all_except_output_proj"])
def test_two_workers_equal_one(run, trained, freezing):
    alone, flags = (
        run.beside("one"),
        f"--finetune {trained.folder} {freezing} --max-updates 3 --optimizer sgd --initial-learning-rate 0.1",
    )
    succeed(2, main, words_without_shape(run, flags))
    train(words_without_shape(alone, f"{flags} --update-interval 2"))
    torch.testing.assert_close(run.weights(), alone.weights(), rtol=1e-4, atol=1e-5)
    old, new = trained.weights("params.best"), run.weights()
    moved = [name for name in new if not torch.equal(new[name], old.get(name, torch.zeros_like(new[name])))]
    assert moved == (
        ["output.bias"] if "output" in freezing else [f"{side}.layers.0.lhuc.weight" for side in ("encoder", "decoder")]
    )


def test_missing_and_extra_weights(run):
    (base := run.beside("base")).train("--max-updates 1 --num-layers 2:1")
    flags = f"-p {base.folder}/params.best --num-layers 1:2 --max-updates 1"
    with pytest.raises(UserError, match="lacks decoder.layers.1.*--allow-missing-params"):
        run.train(flags)
    with pytest.raises(UserError, match="encoder.layers.1.*--ignore-extra-params"):
        run.train(f"{flags} --allow-missing-params")
    run.train(f"{flags} --allow-missing-params --ignore-extra-params")
    assert torch.equal(run.weights("params.00000")["output.weight"], base.weights()["output.weight"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--finetune BASE --num-layers 2", "--num-layers.*1:1.*2:2"),
        (
            "--finetune BASE --fixed-param-names output.bais",
            "output.bais.*output.bias",
        ),
        ("--finetune BASE --fixed-param-names *", "frozen"),
        ("--finetune BASE --keep-optimizer-state --optimizer sgd", "--optimizer .*adam"),
        (f"--finetune {MODEL} --keep-optimizer-state", "training state"),
        ("--finetune BASE -o BASE --overwrite-output", "--overwrite-output"),
        ("--finetune ./missing", "missing"),
        ("--extend-vocab", "--finetune.*--extend-vocab"),
        ("-p BASE/params.best --num-layers 1 --transformer-model-size 8", "24 x 32.*24 x 8"),
    ],
)
def test_what_does_not_fit_is_named(run, trained, flags, message):
    with pytest.raises(UserError, match=message):
        train(words_without_shape(run, flags.replace("BASE", str(trained.folder))))


def test_a_warm_start_takes_scalars_such_as_a_batch_norms_count(tmp_path):
    theirs, ours = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2)
    theirs(torch.randn(3, 2))
    torch.save(dict(theirs.state_dict()), tmp_path / "params")
    adapt(ours, StartOptions(params=str(tmp_path / "params")), [], [])
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_weights_that_differ_are_not_loaded_into_one_tied_matrix(tmp_path):
    theirs, ours = (torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)) for _ in range(2))
    ours[1].weight = ours[0].weight
    torch.save(dict(theirs.state_dict()), tmp_path / "params")
    with pytest.raises(UserError, match="ties 0.weight and 1.weight"):
        adapt(ours, StartOptions(params=str(tmp_path / "params")), [], [])


def test_freezing_that_defeats_its_purpose_is_told(run, trained, text_file):
    source, target = text_file("x y z\n", "new.src"), text_file("X Y Z\n", "new.trg")
    flags = f"--finetune {trained.folder} -s {source} -t {target} --extend-vocab --max-updates 1"
    train(words_without_shape(run, f"{flags} --fixed-param-strategy all_except_decoder"))
    assert re.search("WARNING.*--extend-vocab", run.log)


def test_data_that_is_prepared_for_a_parent_gives_the_same_run(run, trained, command, tmp_path):
    parent, other = f"--finetune {trained.folder}", run.beside("other")
    assert command(f"prepare_data {shlex.join(run.words()[:4])} {parent} -o {tmp_path}/data").status == 0
    train(words_without_shape(run, f"{parent} --max-updates 2"))
    train([*words_without_shape(other, f"{parent} --max-updates 2")[4:], "-d", f"{tmp_path}/data"])
    assert_same_run(run, other)


def test_the_optimizer_state_that_is_kept_is_that_of_the_best_checkpoint(run):
    flags = "--max-updates 15 --optimized-metric flat --decode-and-evaluate 1 --execution eager"
    run.train(flags, metrics=[Metric("flat", lambda *_: 1.0)])
    child = run.beside("child")
    train(words_without_shape(child, f"--finetune {run.folder} --keep-optimizer-state --max-updates 1"))
    assert torch.load(child.states()[-1])["learner"]["moments"][0]["step"] == 5 + 1


@pytest.mark.parametrize(
    ("source", "more"),
    [
        ("ours", "--extend-vocab --keep-optimizer-state"),
        ("ours", "--lora-rank 2 --length-task ratio"),
        ("sockeye", "--lora-rank 2 --extend-vocab"),
        ("ours", "--params parent/params.00001"),
    ],
)
def test_a_run_resumes_after_its_parent_has_moved(run, trained, text_file, tmp_path, monkeypatch, source, more):
    monkeypatch.chdir(tmp_path)
    parent = shutil.copytree(trained.folder if source == "ours" else MODEL, tmp_path / "parent")
    data = f"-s {text_file('a z' + chr(10) + 'b c d e f', 's')} -t {text_file('Z A' + chr(10) + 'C D E F B', 't')}"
    flags, unbroken = f"{data} {more} --execution eager --finetune", run.beside("unbroken")
    train(words_without_shape(unbroken, f"{flags} parent --max-updates 5"))
    train(words_without_shape(run, f"{flags} parent --max-updates 1"))
    parent.rename("moved")
    train(words_without_shape(run, f"{flags} parent --max-updates 2"))
    shutil.rmtree(run.folder / "training_state" / "data")
    train(words_without_shape(run, f"{flags} parent --max-updates 3"))
    train(words_without_shape(run, f"{flags} moved --max-updates 4"))
    train(["--config", f"{run.folder}/args.yaml", "--max-updates", "5"])
    assert_same_run(run, unbroken)
    assert "\nfinetune: parent\n" in (run.folder / "args.yaml").read_text()
