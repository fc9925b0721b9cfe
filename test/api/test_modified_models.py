"""``modify_model`` and ``losses``, for every family."""

import copy
import functools

import pytest
import torch
from torch import nn

from sockeye_like import Metric, UserError, load
from test.helpers import hf_speech, hf_text, speech
from test.helpers.hf_speech import SpeechTuning
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FineTuningRun
from test.helpers.modifications import RESEARCH, Adapted, add_adapters
from test.helpers.processes import succeed
from test.helpers.runs import NO_DROPOUT, EagerRun, LanguageModelRun, Run, assert_close_run, assert_same_run
from test.helpers.training import HALF

NATIVE_SPEECH = "--task speech --num-mel-bins 8 --subsampling-channels 2 --batch-type sentence --batch-size 4"
KINDS = {
    "translation": "",
    "lm": "",
    "ctc": f"{NATIVE_SPEECH} --objective ctc --encoder conformer --r-drop 1 --execution eager",
    "attention": f"{NATIVE_SPEECH} --objective attention",
    "transducer": f"{NATIVE_SPEECH} --objective transducer --execution eager",
    "t5": "",
    "marian": "--lora-rank 2",
    "llama": "",
    "whisper": "--source-lang en",
    "wav2vec2": "",
}


@pytest.fixture(scope="module")
def start(tmp_path_factory, corpus):
    """From a kind of model to a run's class, its corpus and its flags."""
    folder = tmp_path_factory.mktemp("modified")

    @functools.cache
    def get(kind):
        if kind in hf_text.FAMILIES:
            parent = hf_text.build(hf_text.FAMILIES[kind], folder / kind)
            return (
                FineTuningRun,
                hf_text.write_corpus(tmp_path_factory.mktemp(kind)),
                f"--finetune {parent} {ENGLISH_TO_GERMAN}",
            )
        if kind in hf_speech.FAMILIES:
            parent = hf_speech.build(kind, folder / kind)
            return SpeechTuning, hf_speech.write_corpus(folder / kind, 8), f"--finetune {parent}"
        if kind in ("translation", "lm"):
            return (Run, corpus, "") if kind == "translation" else (LanguageModelRun, corpus / "val.trg", "")
        return speech.SpeechRun, speech.write_corpus(tmp_path_factory.mktemp(kind), 8), ""

    return get


def outputs_of(model, run):
    if isinstance(run, SpeechTuning | speech.SpeechRun):
        return model.transcribe(run.corpus / "val.tsv", beam_size=1)
    return model.translate((run.folder / "decode.source.0").read_text().splitlines())


@pytest.mark.parametrize("kind", KINDS)
def test_it_trains_resumes_exactly_decodes_and_loads(start, kind, tmp_path):
    kind_of_run, data, parent = start(kind)
    run, unbroken = (kind_of_run(data, tmp_path / name) for name in ("model", "unbroken"))
    flags = (
        f"{parent} {KINDS[kind]} --checkpoint-interval 2 --decode-and-evaluate {2 if kind in hf_text.FAMILIES else -1}"
    )
    unbroken.train(f"{flags} --max-updates 2", **RESEARCH)
    seen = []
    for updates in (1, 2):
        run.train(f"{flags} --max-updates {updates}", **RESEARCH, callbacks=[lambda event: seen.append(event.model)])
    assert_same_run(run, unbroken)
    assert run.column("probe-train")[-1] > 0 and run.column("decay-train")[-1] > 0 and "probe-val" not in run.rows()[-1]
    assert ("Execution: traced" in run.log) == (kind in ("translation", "lm", "attention"))
    first, last = run.weights("params.00000"), run.weights()
    new = [name for name in last if name.endswith((".up.weight", "probe.weight"))]
    assert len(new) > 1 and not any(torch.equal(first[name], last[name]) for name in new)

    with pytest.raises(UserError, match=r"trained with modify_model=add_adapters.*load\("):
        load(run.folder)
    model = load(run.folder, checkpoint=len(run.rows()), modify_model=add_adapters)
    gains = [[part.gains for part in each.modules() if isinstance(part, Adapted)] for each in (model.module, seen[-1])]
    torch.testing.assert_close(*gains, rtol=0, atol=0)
    if kind != "lm":
        decoded = (run.folder / f"decode.output.0.{len(run.rows()):05d}").read_text().splitlines()
        assert outputs_of(model, run) == decoded

    child = kind_of_run(data, tmp_path / "child")
    tuning = f"{flags.replace('--lora-rank 2', '')} --finetune {run.folder} --max-updates 1 --decode-and-evaluate 0"
    with pytest.raises(UserError, match="trained with modify_model=add_adapters"):
        child.train(tuning)
    child.train(f"{tuning} --execution eager", modify_model=add_adapters)
    assert child.column("perplexity-val")[0] == pytest.approx(min(run.column("perplexity-val")), rel=1e-4)


@pytest.mark.eager
def test_a_loss_is_a_sum_that_is_divided_as_the_main_one_is(run):
    """The oracle: the cross-entropy once more, from the states and the labels, doubles SGD's step."""

    def cross_entropy(step):
        assert len(step.hidden) == len(step.labels) == step.count == len(step.batch.places)
        return nn.functional.cross_entropy(step.model.output(step.hidden), step.labels, reduction="sum")

    flags, doubled = "--optimizer sgd --label-smoothing 0 --max-updates 3 --update-interval 2", run.beside("doubled")
    run.train(f"{flags} --initial-learning-rate 0.1", losses={"again": cross_entropy})
    doubled.train(f"{flags} --initial-learning-rate 0.2")
    assert_close_run(run, doubled)
    assert torch.tensor(run.column("again-train")).exp().tolist() == pytest.approx(run.column("perplexity-train"))


def test_the_trace_of_a_modified_model_trains_as_the_eager_one(run, tracer):
    eager = run.beside("eager")
    run.train("--max-updates 3 --execution trace", **RESEARCH)
    eager.train("--max-updates 3 --execution eager", **RESEARCH)
    assert f"traced with {tracer}" in run.log
    assert_close_run(run, eager)


def test_a_layer_that_keeps_something_for_a_loss_is_not_traced(run):
    def keep(model):
        model.encoder.layers[0].register_forward_hook(lambda layer, _, states: setattr(layer, "kept", states))
        return model

    def size(step):
        kept = step.model.encoder.layers[0].kept
        assert kept.shape[:2] == step.batch.source.shape[:2]
        return kept.square().sum()

    run.train("--max-updates 3", modify_model=keep, losses={"size": size})
    assert "Execution: eager" in run.log and run.column("size-train")[0] > 0


@pytest.mark.parametrize("flags", [*HALF, "--activation-checkpointing --optimizer muon --ema-decay 0.9"])
def test_mixed_precision_and_the_like_resume_exactly(run, flags):
    unbroken, flags = run.beside("unbroken"), flags + " --execution eager" * (flags != HALF[0])
    unbroken.train(f"{flags} --max-updates 5", **RESEARCH)
    for updates in (2, 5):
        run.train(f"{flags} --max-updates {updates}", **RESEARCH)
    assert_same_run(run, unbroken)
    assert not torch.equal(run.weights()["probe.weight"], run.weights("params.00000")["probe.weight"])


def with_a_spare_layer(model):
    model.spare = nn.Linear(2, 2)
    return add_adapters(model)


def train_each(launches):
    for run, flags in launches:
        run.train(flags, **RESEARCH | {"modify_model": with_a_spare_layer})


@pytest.mark.long
@pytest.mark.parametrize("kind", ["translation", "llama", "attention", "whisper"])
def test_two_workers_give_the_model_of_one(start, kind, tmp_path):
    kind_of_run, data, parent = start(kind)
    alone, ddp, fsdp = (kind_of_run(data, tmp_path / name) for name in ("alone", "ddp", "fsdp"))
    flags = f"{parent} {KINDS[kind]} --optimizer sgd --batches-per-update 2 --decode-and-evaluate 1 --max-updates 2"
    train_each([(alone, f"{flags} --execution eager")])
    sharded = f"{flags} --parallel fsdp"
    succeed(2, train_each, [(ddp, flags), (fsdp, f"{sharded} --max-updates 1"), (fsdp, sharded)])
    for run in (ddp, fsdp):
        assert_close_run(run, alone)
        assert run.column("decay-train")[-1] == pytest.approx(alone.column("decay-train")[-1], rel=1e-4)


class Wrapped(nn.Module):
    def __init__(self, layer, after):
        super().__init__()
        self.layer, self.after = layer, after

    def forward(self, *inputs):
        return self.after(self.layer(*inputs))


def wrap_layers(model, after=None):
    layers = model.decoder.layers
    layers[0] = Wrapped(layers[0], after or nn.Linear(32, 32))
    return model


def test_a_trained_model_is_modified_after_its_weights_are_in(trained, tmp_path):
    """An identity around a whole decoder layer leaves every output as it was."""
    run, same = EagerRun(trained.corpus, tmp_path / "model"), functools.partial(wrap_layers, after=nn.Identity())
    flags = f"--transformer-model-size 32 --transformer-attention-heads 4 {NO_DROPOUT} --max-updates 1"
    run.train(f"{flags} --finetune {trained.folder} --decode-and-evaluate -1", modify_model=same)
    lines, expected = (trained.corpus / "val.src").read_text().splitlines(), load(trained.folder)
    assert (run.folder / "decode.output.0.00001").read_text().splitlines() == expected.translate(lines)
    assert load(trained.folder, modify_model=same).nbest(lines, 2) == expected.nbest(lines, 2)
    for name, source in (("of the plain model", trained), ("of the modified one", run)):
        (other := run.beside(name)).train(f"{flags} --params {source.folder}/params.best", modify_model=same)
        assert torch.equal(other.weights("params.00000")["output.bias"], source.weights("params.best")["output.bias"])


def test_a_new_instance_is_loaded_in_evaluation_mode(trained):
    def rebuild(model):
        other = type(model)(model.shape)
        other.load_state_dict(model.state_dict())
        return other

    assert not any(part.training for part in load(trained.folder, modify_model=rebuild).module.modules())


class OverTime(nn.Module):
    """It starts as the identity. In decoding, the axis that it sums along is that of the hypotheses."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, states):
        return states + self.gate * states.cumsum(-2)


def hook_the_whole(model):
    model.register_forward_hook(lambda _, __, outputs: (2 * outputs[0], *outputs[1:]))
    return model


@pytest.mark.parametrize(
    ("kind", "function", "message"),
    [
        ("translation", lambda model: None, "returned None"),
        ("translation", nn.Sequential, "returned a Sequential"),
        ("translation", lambda model: wrap_layers(model, OverTime()), "decode otherwise than it trains"),
        ("attention", lambda model: wrap_layers(model, OverTime()), "decode otherwise than it trains"),
        *((kind, hook_the_whole, "decode otherwise") for kind in ("lm", "ctc", "llama", "whisper")),
    ],
)
def test_a_modification_that_decoding_would_miss_is_refused(start, kind, function, message, tmp_path):
    kind_of_run, data, parent = start(kind)
    with pytest.raises(UserError, match=message):
        kind_of_run(data, tmp_path / "model").train(f"{parent} {KINDS[kind]} --dry-run", modify_model=function)


@pytest.mark.eager
def test_a_resume_needs_the_same_functions(run):
    run.train("--max-updates 1", **RESEARCH)
    before = (run.folder / "config").read_bytes()
    for change, message in (
        ({"losses": None}, "losses= of train in Python: decay, probe -> unset"),
        ({"modify_model": None}, "modify_model= of train in Python: a function -> unset"),
        ({"modify_model": with_a_spare_layer}, "other names or shapes"),
        ({"modify_model": lambda model: freeze_encoder(add_adapters(model))}, "freezes others"),
    ):
        with pytest.raises(UserError, match=message):
            run.train("--max-updates 2", **RESEARCH | change)
    assert (run.folder / "config").read_bytes() == before
    on_a_copy = RESEARCH | {"modify_model": lambda model: add_adapters(copy.deepcopy(model))}
    assert run.train("--max-updates 2", **on_a_copy).new_updates == 1


@pytest.mark.eager
def test_an_optimizers_state_goes_only_to_the_same_parameters(run):
    run.train("--max-updates 1", modify_model=freeze_encoder)
    flags = f"--finetune {run.folder} --keep-optimizer-state --max-updates 1"
    for function in (None, add_adapters):
        with pytest.raises(UserError, match="modify_model differs"):
            run.beside("refused").train(flags, modify_model=function)
    assert run.beside("child").train(flags, modify_model=freeze_encoder).trained


@pytest.mark.eager
def test_commands_and_exports_say_that_they_lack_the_function(run, command, text_file, tmp_path):
    run.train("--max-updates 1", modify_model=add_adapters)
    lines, model = text_file("a b\n"), f"-m {run.folder}"
    for line in (
        f"translate {model} -i {lines}",
        f"translate {model} -i {lines} --engine ctranslate2",
        f"score {model} -s {lines} -t {lines}",
        f"export {model} -o {tmp_path}/ctranslate2",
        " ".join(["train", *run.beside("student").words(f"--teacher-model {run.folder} --max-updates 1")]),
    ):
        result = command(line)
        assert result.status == 2 and "modify_model=add_adapters" in result.err, line
    with pytest.raises(UserError, match="does not make that model: 2 tensors differ.*spare"):
        load(run.folder, modify_model=with_a_spare_layer)
    with pytest.raises(UserError, match="no torch module"):
        load(run.folder, modify_model=add_adapters, engine="ctranslate2")
    assert command(f"export {model} --format native -o {tmp_path}/native").status == 0
    assert "modify_model=add_adapters" in (tmp_path / "native" / "README.md").read_text()
    scores = [load(path, modify_model=add_adapters).score(["a"], ["A"]) for path in (run.folder, tmp_path / "native")]
    assert scores[0] == scores[1]
    assert command(f"quantize {model}").status == 0
    assert load(run.folder, modify_model=add_adapters).score(["a"], ["A"]) == pytest.approx(scores[0], abs=0.01)


def freeze_encoder(model):
    model.encoder.requires_grad_(False)
    nn.init.constant_(model.output.bias, 0.5)
    return model


@pytest.mark.eager
def test_a_function_that_only_sets_and_freezes_weights_gives_an_ordinary_model(run, command, tmp_path):
    run.train("--max-updates 2", modify_model=freeze_encoder)
    first, last = run.weights("params.00000"), run.weights()
    assert all(torch.equal(first[name], last[name]) for name in last if name.startswith("encoder."))
    assert (first["output.bias"] == 0.5).all() and command(f"export -m {run.folder} -o {tmp_path}/out").status == 0
    for function in (None, freeze_encoder):
        assert torch.equal(load(run.folder, modify_model=function).module.output.bias, last["output.bias"])


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model.decoder.positions, "scale", 1.0),
        lambda model: model.decoder.final.register_forward_hook(lambda _, __, states: -states),
        lambda model: setattr(model.output, "weight", nn.Parameter(model.output.weight.clone())),
        lambda model: setattr(model.output, "__class__", type("Other", (nn.Linear,), {})),
    ],
    ids=["attribute", "hook", "untying", "class"],
)
@pytest.mark.eager
def test_a_change_that_leaves_all_names_alone_is_noticed(run, change):
    run.train("--max-updates 1", modify_model=lambda model: (change(model), model)[1])
    with pytest.raises(UserError, match="cannot be used without"):
        load(run.folder)


@pytest.mark.parametrize(
    ("losses", "message"),
    [
        ({"each": lambda step: step.hidden.sum(1)}, r"each must return .* shape \(\d+,\)"),
        ({"detached": lambda step: step.hidden.sum().item()}, "detached must return a tensor"),
        ({"perplexity": len}, "cannot be called 'perplexity'"),
        ({"mine": len}, "cannot be called 'mine'"),
        ({"a=b": len}, "cannot be called 'a=b'"),
        ([len], "takes a dict"),
    ],
)
def test_a_dry_run_finds_a_wrong_loss(run, losses, message):
    with pytest.raises(UserError, match=message):
        run.train("--dry-run --execution eager --decode-and-evaluate 1", losses=losses, metrics=[Metric("mine", len)])


def test_a_loaded_model_follows_what_is_done_to_its_module(trained):
    model, calls = load(trained.folder), []
    before = model.translate(["a b c"])
    with model.module.decoder.layers[0].feed_forward.register_forward_hook(lambda *_: calls.append(1)):
        assert model.translate(["a b c"]) == before and calls
    with torch.no_grad():
        model.module.decoder.layers[0].cross_attention.output.weight.zero_()
    assert model.translate(["a b c"]) == model.translate(["h g f"]) != before
    assert len(load([trained.folder] * 2).module) == 2
