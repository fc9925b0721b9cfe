import shutil

import peft
import pytest
import torch
import transformers

import sockeye_like
from sockeye_like.core.errors import UserError
from sockeye_like.nn.lora import load_whole_weights
from test.helpers import FIXTURES, runs
from test.helpers.hf_text import ENGLISH_TO_GERMAN, network_class
from test.helpers.tracing import under_tracers


@pytest.mark.parametrize(("name", "targets"), [("t5", "q v"), ("gpt2", "c_attn c_proj"), ("marian", "fc1")])
def test_files_hold_only_adapters_which_merge_as_peft_merges_them(name, targets, published, run):
    run.train(
        f"--finetune {published(name)} {ENGLISH_TO_GERMAN} --max-updates 3 --lora-rank 2 --lora-alpha 3 "
        f"--lora-targets {targets}"
    )
    adapters, state = run.weights(), torch.load(run.states()[-1], weights_only=True)["learner"]
    assert all(".lora_" in key for key in adapters) and state["weights"].keys() == adapters.keys()
    assert len(state["moments"]) == len(adapters)

    network = network_class(transformers.AutoConfig.from_pretrained(published(name))).from_pretrained(published(name))
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets.split(), fan_in_fan_out=name == "gpt2")
    adapted = peft.get_peft_model(network, config)
    assert not adapted.base_model.model.load_state_dict(adapters, strict=False).unexpected_keys
    theirs, ours = adapted.merge_and_unload().state_dict(), load_whole_weights(run.folder / "params.00002")
    theirs.pop("final_logits_bias", None)
    torch.testing.assert_close({key: ours[key] for key in theirs}, theirs)


@pytest.mark.long
@under_tracers(["", "--decoder ssru_transformer"], [""])
def test_our_own_model_is_traced_with_adapters_and_resumes_from_its_own_base(case, corpus, tmp_path, tracer, command):
    parent, shape = runs.Run(corpus, tmp_path / "parent"), case
    parent.train(f"--max-updates 5 {shape} --execution eager")
    run, broken = parent.beside("whole"), parent.beside("broken")
    flags = f"--finetune {parent.folder} --lora-rank 2 --execution trace --average-best 2"
    # An eager run gives the bits of a traced one, and starts sooner.
    run.train(f"{flags} --max-updates 10 --execution eager")
    broken.train(f"{flags} --max-updates 5")
    parent.train(f"--max-updates 10 {shape} --execution eager")
    broken.train(f"{flags} --max-updates 10")
    runs.assert_same_run(run, broken)
    assert all(tensor.any() for key, tensor in run.weights().items() if "lora_B" in key)
    scored = command(f"score -m {run.folder} -c 3 -s {corpus}/val.src -t {corpus}/val.trg")
    assert f"Perplexity: {run.column('perplexity-val')[-1]:.3f}" in scored.err


def test_a_model_of_sockeyes_takes_adapters(corpus, tmp_path):
    class Plain(runs.Run):
        usual_flags = "--batch-size 64 --initial-learning-rate 0.01 --decode-and-evaluate 0 --extend-vocab"

    run = Plain(corpus, tmp_path / "model")
    run.train(f"--finetune {FIXTURES}/sockeye_model --lora-rank 2 --max-updates 8")
    assert run.column("perplexity-val")[-1] < run.column("perplexity-val")[0]
    assert len(sockeye_like.load(run.folder).translate(["a b c"])) == 1


def test_errors_name_the_cause(published, run, tmp_path):
    start = f"--finetune {published('t5')} {ENGLISH_TO_GERMAN} --max-updates 1"
    for flags, message in (
        ("--lora-rank 2", "--finetune.*--params"),
        (f"{start} --lora-alpha 4", "--lora-rank"),
        (f"{start} --lora-rank 2 --lora-targets q_proj", "q_proj.*q, k, v, o"),
    ):
        with pytest.raises(UserError, match=message):
            run.train(flags)
    run.train(f"{start} --lora-rank 2 --overwrite-output")
    copy = shutil.copytree(run.folder, tmp_path / "copy", ignore=shutil.ignore_patterns("params.base"))
    with pytest.raises(UserError, match="params.base"):
        sockeye_like.load(copy)


@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_run_resumes_after_its_parent_has_moved(is_tuned, published, run, tmp_path):
    parent, unbroken = shutil.copytree(published("t5"), tmp_path / "published"), run.beside("unbroken")
    if is_tuned:
        (earlier := run.beside("tuned")).train(f"--finetune {parent} {ENGLISH_TO_GERMAN} --max-updates 1")
        parent = earlier.folder
    # The new letter makes the embeddings grow, and train.
    (tmp_path / "new.trg").write_text((run.corpus / "train.trg").read_text().replace("e", "ж"))
    flags = f"{ENGLISH_TO_GERMAN} -t {tmp_path}/new.trg --extend-vocab --lora-rank 2 --finetune"
    unbroken.train(f"{flags} {parent} --max-updates 3")
    run.train(f"{flags} {parent} --max-updates 1")
    moved = parent.rename(tmp_path / "moved")
    run.train(f"{flags} {parent} --max-updates 2")
    run.train(f"{flags} {moved} --max-updates 3")
    runs.assert_same_run(run, unbroken)
    assert any(".lora_" not in name for name in run.weights())
    assert (run.folder / "config").read_text() == (unbroken.folder / "config").read_text()
