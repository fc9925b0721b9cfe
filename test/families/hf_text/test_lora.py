import json
import math
import re
import shutil

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

import sockeye_like
from sockeye_like.core.errors import UserError
from sockeye_like.nn.lora import load_whole_weights
from sockeye_like.train import train
from test.helpers import FIXTURES, runs
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FAMILIES, Family, Oracle, build, network_class, pairs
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


@pytest.mark.parametrize("name", ["qwen3", "t5"])
def test_qlora_has_the_loss_of_the_rounded_weights_and_resumes(name, published, run, command):
    flags = (
        f"--finetune {published(name)} {ENGLISH_TO_GERMAN} --lora-rank 2 --lora-base-dtype nf4 --checkpoint-interval 1"
    )
    resumed, oracle = run.beside("resumed"), Oracle(published(name), FAMILIES[name])
    run.train(f"{flags} --max-updates 2 --decode-and-evaluate 1")
    for updates in (1, 2):
        resumed.train(f"{flags} --max-updates {updates} --decode-and-evaluate 1")
    runs.assert_same_run(run, resumed)
    assert all(tensor.any() for key, tensor in run.weights().items() if "lora_B" in key)
    exact, whole = oracle.perplexity(pairs(6, 1)), load_whole_weights(run.folder / "params.00001")
    for path, layer in oracle.network.named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":
            layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.bfloat16(), quant_type="nf4")).float()
            torch.testing.assert_close(whole[f"{path}.weight"], layer.weight.data, rtol=0.01, atol=0)
    rounded = oracle.perplexity(pairs(6, 1))
    assert run.column("perplexity-val")[0] == pytest.approx(rounded, rel=0.03) and rounded != exact
    assert len(sockeye_like.load(run.folder).translate(["a dog."], max_output_length=2)) == 1


@pytest.mark.parametrize("name", ["gemma2", "gpt2", "flan-t5"])
def test_an_exported_adapter_loads_in_peft_and_here(name, published, run, command, tmp_path):
    (tmp_path / "trg").write_text((run.corpus / "train.trg").read_text().replace("ß", "ẞ"))
    lora = "--lora-rank 2 --lora-alpha 3"
    run.train(f"--finetune {published(name)} {ENGLISH_TO_GERMAN} --max-updates 3 {lora} -t {tmp_path}/trg")
    result, adapter = command(f"export -m {run.folder} -o {tmp_path}/adapter --format peft"), tmp_path / "adapter"
    (expected,), oracle = (
        sockeye_like.load(run.folder).score(["a dog."], ["ein Hund."]),
        Oracle(published(name), FAMILIES[name]),
    )
    if rows := re.search(r"resize_token_embeddings.(\d+)", result.err):
        oracle.network.config.tie_word_embeddings = name != "flan-t5"
        oracle.network.resize_token_embeddings(int(rows[1]))
    assert bool(rows) == (name != "gpt2")
    oracle.network = peft.PeftModel.from_pretrained(oracle.network, adapter)
    assert math.log(oracle.perplexity([("a dog.", "ein Hund.")])) == pytest.approx(expected, abs=1e-4)
    for engine in ("torch", "ctranslate2"):
        assert sockeye_like.load(adapter, engine=engine).score(["a dog."], ["ein Hund."]) == pytest.approx(
            [expected], abs=1e-3
        )
    (further := run.beside("further")).train(f"--finetune {adapter} --max-updates 1 --lora-rank 2")
    assert further.column("perplexity-val")[0] == pytest.approx(min(run.column("perplexity-val")), rel=1e-4)
    assert "already tuned" in command(f"export -m {further.folder} -o {tmp_path}/again --format peft").err


def test_an_adapter_states_the_task_of_its_model_whatever_its_layers_are_called(published, run, command, tmp_path):
    """OPT has no encoder, and its layers lie under ``model.decoder``."""
    sizes = {"hidden_size": 16, "ffn_dim": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    opt = build(Family(FAMILIES["gpt2"].tokenizer, transformers.OPTConfig, sizes), tmp_path / "opt")
    for task, start in (("CAUSAL_LM", opt), ("SEQ_2_SEQ_LM", f"{published('t5')} --lora-targets encoder.*")):
        (tuned := run.beside(task)).train(f"--finetune {start} {ENGLISH_TO_GERMAN} --max-updates 1 --lora-rank 2")
        command(f"export -m {tuned.folder} -o {tuned.folder}-adapter --format peft")
        assert json.loads((tmp_path / f"{task}-adapter" / "adapter_config.json").read_text())["task_type"] == task


def test_no_adapter_is_exported_for_a_base_that_may_be_another(published, run, command, tmp_path, monkeypatch):
    def halved(model):
        model.get_submodule("transformer.h.0.mlp.c_fc").weight.data /= 2
        return model

    flags = f"{ENGLISH_TO_GERMAN} --max-updates 1 --lora-rank 2 --finetune"
    train(run.words(f"{flags} {published('gpt2')}"), modify_model=halved)
    assert "modify_model=halved" in command(f"export -m {run.folder} -o {tmp_path}/adapter --format peft").err
    monkeypatch.chdir(published("gpt2").parent)
    (relative := run.beside("relative")).train(f"{flags} gpt2")
    monkeypatch.chdir(tmp_path)
    assert "gpt2, which is not there" in command(f"export -m {relative.folder} -o adapter --format peft").err
    assert not (tmp_path / "adapter").exists()


@pytest.mark.parametrize(("name", "more"), [("marian", ""), ("marian", "--extend-vocab"), ("t5", "--extend-vocab")])
def test_checkpoints_are_decoded_on_a_base_in_bfloat16(name, more, published, run, tmp_path):
    """Marian's output layer has a bias, and with new tokens the layer trains in float32."""
    (tmp_path / "trg").write_text((run.corpus / "train.trg").read_text().replace("ß", "ẞ"))
    run.train(
        f"--finetune {published(name)} {ENGLISH_TO_GERMAN} -t {tmp_path}/trg --max-updates 1 --lora-rank 2 "
        f"--lora-base-dtype bfloat16 --decode-and-evaluate 1 {more}"
    )
    assert "failed" not in run.log and 0 <= run.column("chrf-val")[-1] <= 100


def test_an_adapter_that_peft_has_saved_is_taken(published, run, tmp_path):
    oracle, adapter = Oracle(published("qwen3"), FAMILIES["qwen3"]), tmp_path / "adapter"
    config = peft.LoraConfig(
        r=2, use_dora=True, init_lora_weights=False, modules_to_save=["lm_head"], task_type="CAUSAL_LM"
    )
    oracle.network = peft.get_peft_model(oracle.network, config).eval()
    oracle.network.save_pretrained(adapter)
    run.train(f"--finetune {adapter} {ENGLISH_TO_GERMAN} --max-updates 1")
    assert run.column("perplexity-val")[0] == pytest.approx(oracle.perplexity(pairs(6, 1)), rel=1e-4)
    (adapter / "adapter_config.json").write_text('{"base_model_name_or_path": "/no/such/folder"}')
    with pytest.raises(UserError, match="an adapter for /no/such/folder"):
        sockeye_like.load(adapter)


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
