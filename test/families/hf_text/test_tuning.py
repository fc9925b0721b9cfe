"""The trainer's guarantees and flags, on pretrained models."""

import json
import re
import shutil

import ctranslate2
import pytest
import torch
import transformers

import sockeye_like
from sockeye_like.core.errors import UserError
from sockeye_like.families.hf_text.build import TextFineTuning
from sockeye_like.families.hf_text.family import write_tokenizer
from sockeye_like.training.step import TrainingStep
from test.helpers import processes, runs
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FAMILIES, FineTuningRun, pairs, train_as_worker

SOURCES = [source for source, _ in pairs(4, 3)]


def tuning(folder, more=""):
    return f"--finetune {folder} {ENGLISH_TO_GERMAN} {more}"


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("nllb", "--ema-decay 0.9"),
        ("t5", "--amp --amp-dtype bfloat16 --amp-level O2 --r-drop 1"),
        ("flan-t5", ""),
        ("mt5", "--lora-rank 2"),
        ("marian", "--lora-rank 2 --lora-dropout 0.1 --amp --amp-dtype bfloat16"),
        ("qwen2", "--lora-rank 2 --lora-base-dtype bfloat16 --decode-and-evaluate 2"),
        ("gpt2", "--optimizer muon --activation-checkpointing"),
    ],
)
def test_a_resume_is_exact_and_needs_only_its_own_folder(name, more, published, run, tmp_path):
    parent, broken = shutil.copytree(published(name), tmp_path / "parent"), run.beside("broken")
    run.train(tuning(parent, f"{more} --max-updates 6"))
    broken.train(tuning(parent, f"{more} --max-updates 3"))
    for path in parent.glob("*.*"):
        path.write_text("Another model is here now.")
    broken.train(tuning(parent, f"{more} --max-updates 6"))
    runs.assert_same_run(run, broken)
    assert run.column("perplexity-val")[-1] < run.column("perplexity-val")[0] and "failed" not in run.log


def test_a_resume_with_another_model_is_refused(published, run):
    run.train(tuning(published("t5"), "--max-updates 1"))
    with pytest.raises(UserError, match="pretrained model: T5.* -> MT5"):
        run.train(tuning(published("mt5"), "--max-updates 2"))


@pytest.mark.long
@pytest.mark.parametrize(("name", "more"), [("nllb", ""), ("llama", "--lora-rank 2")])
def test_two_workers_give_the_model_of_one_and_one_goes_on_from_them(name, more, published, run):
    """NLLB drops other layers on each worker."""
    flags, shared = tuning(published(name), f"{more} --optimizer sgd --checkpoint-interval 2"), run.beside("shared")
    run.train(f"{flags} --update-interval 2 --max-updates 4")
    ended = processes.in_processes(2, train_as_worker, shared, f"{flags} --max-updates 2")
    assert ended.statuses == [0, 0], ended.consoles
    shared.train(f"{flags} --update-interval 2 --max-updates 4")
    runs.assert_close_run(run, shared)


def test_the_preset_learns_with_a_rate_for_the_family_and_keeps_it_on_a_resume(published, sentences, tmp_path):
    class WithPreset(runs.Run):
        usual_flags = "--config translation/finetune --batch-size 64 --learning-rate-warmup 1"

    run, seen = WithPreset(sentences, tmp_path / "model"), []
    run.train(tuning(published("t5"), "--max-checkpoints 1 --average-best 2"), callbacks=[seen.append])
    run.train(tuning(published("t5"), "--average-best 2"))
    assert run.log.count("Learning rate: 0.001") == 1 and "Training has ended" in run.log
    assert "though the default" not in run.log
    assert seen and None not in run.column("bleu-val")
    assert run.column("perplexity-val")[-1] < run.column("perplexity-val")[0]


def test_a_dry_run_shows_what_the_model_is_given_and_keeps_nothing(published, run, capsys):
    run.train(tuning(published("nllb"), "--dry-run"))
    assert "Each example: eng_Latn {source} </s> -> </s> deu_Latn {target} </s>" in "".join(capsys.readouterr())
    assert not run.folder.exists()


@pytest.mark.parametrize("more", ["", "--extend-vocab"])
def test_prepared_data_gives_the_same_run(more, published, run, command, tmp_path):
    flags, other = tuning(published("gpt2" if not more else "t5"), more), run.beside("other")
    text = f"-s {run.corpus}/train.src -t {run.corpus}/train.trg"
    assert command(f"prepare_data {text} -o {tmp_path}/data {flags}").status == 0
    run.train(f"{flags} --max-updates 3")
    other.train(f"{flags} --max-updates 3 --prepared-data {tmp_path}/data")
    runs.assert_same_run(run, other)
    for wrong in (
        "",
        f"{flags} --prompt '{{source}} x'" if not more else tuning(published("t5"), "--extend-vocab false"),
    ):
        with pytest.raises(UserError, match="--finetune, --prompt"):
            run.beside("wrong").train(f"{wrong} --prepared-data {tmp_path}/data")


def test_each_corpus_has_its_own_languages(published, run, monkeypatch):
    seen, update = [], TrainingStep.update

    def watched(step, batches, *more):
        batch = batches[0].load()
        seen.extend(zip(batch.source[:, :2, 0].tolist(), batch.target[:, 1, 0].tolist(), strict=True))
        return update(step, batches, *more)

    monkeypatch.setattr(TrainingStep, "update", watched)
    english, german = run.corpus / "train.src", run.corpus / "train.trg"
    run.train(
        f"--finetune {published('nllb')} -s {english} {german} -t {german} {english} "
        "--source-lang en de --target-lang de en --max-num-epochs 1"
    )
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(published("nllb")), []
    for side, codes in enumerate((["eng_Latn", "deu_Latn"], ["deu_Latn", "eng_Latn"])):
        tokenizer.src_lang = codes[0]
        expected += [(tokenizer(pair[side]).input_ids[:2], tokenizer.get_vocab()[codes[1]]) for pair in pairs(24)]
    assert sorted(seen) == sorted(expected)
    with pytest.raises(UserError, match="en to de, de to en.*--source-lang"):
        sockeye_like.load(run.folder)
    model = sockeye_like.load(run.folder, target_lang="en")
    assert model._inference._translator.engine._collator.frames[0].before_source == (tokenizer.get_vocab()["deu_Latn"],)


@pytest.mark.parametrize(
    ("name", "strategy", "trained"),
    [
        ("marian", "all_except_decoder", r"model\.decoder\.layers\."),
        ("t5", "all_except_feed_forward", r".*\.DenseReluDense\."),
        ("gpt2", "all_except_outer_layers", r"transformer\.h\.[01]\."),
        ("llama", "all_except_output_proj", r"lm_head\."),
    ],
)
def test_freezing_strategies_know_transformers_names(name, strategy, trained, published, run):
    run.train(tuning(published(name), f"--max-updates 3 --fixed-param-strategy {strategy}"))
    before, after = run.weights("params.00001"), run.weights()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed and changed == set(filter(re.compile(trained).match, before))


def test_the_dropout_flags_reach_the_model_or_are_refused(published, run):
    def perplexity(name, more):
        tuned = run.beside(name)
        tuned.train(tuning(published("t5"), f"--max-updates 1 {more}"))
        return tuned.column("perplexity-train")[-1]

    assert perplexity("own", "") == perplexity("same", "--transformer-dropout-prepost 0.1")
    assert perplexity("own", "") != perplexity("none", "--transformer-dropout-prepost 0")
    with pytest.raises(UserError, match="--transformer-dropout-act.* t5"):
        perplexity("refused", "--transformer-dropout-act 0.2")


@pytest.mark.parametrize("name", ["marian-multilingual", "m2m100", "nllb", "mbart", "mbart50", "t5", "mt5"])
def test_a_new_language_gets_its_token_and_characters(name, published, tmp_path, command):
    lines = [(source, f"{target[:-1]} дом жук.") for source, target in pairs(8)]
    for part in ("train", "val"):
        for ending, side in zip(("src", "trg"), zip(*lines, strict=True), strict=True):
            (tmp_path / f"{part}.{ending}").write_text("\n".join(side) + "\n")
    run, code = FineTuningRun(tmp_path, tmp_path / "model"), "Udmurt" if "t5" in name else "udm"
    flags = f"--finetune {published(name)} --source-lang en --target-lang {code} --max-updates 3"
    if "t5" not in name:
        with pytest.raises(UserError, match="udm.*--extend-vocab"):
            run.train(flags)
    run.train(f"{flags} --extend-vocab --lora-rank 2")
    old = transformers.AutoModelForSeq2SeqLM.from_pretrained(published(name)).get_output_embeddings().weight
    tokens = list(json.loads((run.folder / "vocab.trg.0.json").read_text()))
    assert set("домжук") <= set(tokens[len(old) :]) and run.log.count("0.00% unknown") == 4
    first, last = (run.weights(file)["lm_head.weight"] for file in ("params.00001", None))
    assert not torch.equal(first[len(old) :], last[len(old) :]) and torch.equal(first[: len(old)], old)

    model = sockeye_like.load(run.folder)
    assert model.translate(["a dog."], target_prefixes=["дом жук."], max_output_length=1) == ["дом жук."]
    assert command(f"export -m {run.folder} -o {tmp_path}/fast").status == 0
    ours = model._inference._translator.tokenizers.target
    if name == "m2m100":
        result = command(f"export -m {run.folder} -o {tmp_path}/e --format transformers")
        assert result.status == 2 and "--extend-vocab" in result.err
        return
    assert command(f"export -m {run.folder} -o {tmp_path}/export --format transformers").status == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "export")
    assert tokenizer(text_target=lines[0][1], add_special_tokens=False).input_ids == ours.encode(lines[0][1])[0]
    assert network.get_input_embeddings().num_embeddings == len(tokens)
    if name == "nllb":
        (child := run.beside("child")).train(f"--finetune {tmp_path}/export --max-updates 1")
        assert child.column("perplexity-val")[0] == pytest.approx(min(run.column("perplexity-val")), rel=1e-4)


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_tuned_model_is_a_parent_like_any_other(published, run, command, tmp_path, is_exported):
    run.train(tuning(published("gpt2"), "--prompt 'en: {source}\\nde:' --lora-rank 2 --max-updates 3"))
    child, parent = run.beside("child"), tmp_path / "export" if is_exported else run.folder
    assert not is_exported or command(f"export -m {run.folder} -o {parent} --format transformers").status == 0
    child.train(f"--finetune {parent} --max-updates 2")
    assert child.train(f"--finetune {parent} --max-updates 3").new_updates == 1
    assert child.column("perplexity-val")[0] == pytest.approx(run.column("perplexity-val")[-1], rel=1e-4)
    assert "'en: {source}" in (child.folder / "config").read_text()


def test_a_chat_template_that_holds_the_date_is_rendered_once(published, run, tmp_path, monkeypatch):
    parent = shutil.copytree(published("qwen2"), tmp_path / "parent")
    template = parent / "chat_template.jinja"
    template.write_text("{{ strftime_now('%f') }}" + template.read_text())
    frames, make = [], TextFineTuning.build

    def watched(self, prepared):
        frames.append(self._frames[0])
        return make(self, prepared)

    monkeypatch.setattr(TextFineTuning, "build", watched)
    for updates in (1, 2):
        run.train(tuning(parent, f"--max-updates {updates}"))
    assert frames[0] == frames[1] == sockeye_like.load(run.folder)._inference._translator.engine._collator.frames[0]


@pytest.mark.parametrize("name", ["t5", "nllb", "qwen2"])
def test_text_that_spells_a_special_token_stays_text(name, published):
    translator = sockeye_like.load(published(name), source_lang="en", target_lang="de")._inference._translator
    tokenizer = transformers.AutoTokenizer.from_pretrained(published(name))
    special = set(tokenizer.all_special_ids) - {tokenizer.convert_tokens_to_ids("<unk>")}
    for side in translator.tokenizers:
        (ids,) = side.encode("a </s> <pad> deu_Latn <|im_end|> <extra_id_0> dog")
        assert len(ids) > 6 and not special & set(ids)


@pytest.mark.parametrize("name", ["marian", "llama"])
def test_the_commands_take_an_untouched_model_with_every_kind_of_search(name, published, command, text_file):
    source = text_file("\n".join([*SOURCES, "", "a dog " * 80]) + "\n")
    start = f"translate -m {published(name)} {ENGLISH_TO_GERMAN} -i {source} --max-output-length 4"
    alone, together = (command(f"{start} --batch-size {size}") for size in (1, 8))
    assert alone.lines == together.lines and len(alone.lines) == 6 and alone.lines[4] == ""
    assert "Line 6 has" in alone.err and "pieces" in alone.err
    assert command(f"{start} -m {published(name)} --batch-size 8").lines == alone.lines
    assert len(json.loads(command(f"{start} --nbest-size 3").lines[0])["translations"]) == 3
    samples = [
        command(f"{start} --sample --seed {seed} --batch-size {size}").lines for seed, size in ((1, 1), (1, 8), (2, 8))
    ]
    assert samples[0] == samples[1] != samples[2]
    for dtype in ("int8", "bfloat16"):
        assert len(command(f"{start} --dtype {dtype} --batch-size 8").lines) == 6
    scored = command(f"score -m {published(name)} {ENGLISH_TO_GERMAN} -s {source} -t {source}")
    assert len(scored.lines) == 6 and scored.lines[5] == "inf" and "its cost is inf" in scored.err


def test_lines_past_the_models_positions_are_refused(published, tmp_path):
    for name in ("train.src", "train.trg", "val.src", "val.trg"):
        (tmp_path / name).write_text("a dog " * 60 + "\n")
    with pytest.raises(UserError, match="127:127.*--max-seq-len"):
        FineTuningRun(tmp_path, tmp_path / "model").train(f"--finetune {published('marian')} --max-seq-len 900")
    assert FAMILIES["marian"].settings["max_position_embeddings"] == 128


def test_a_source_prefix_past_the_models_positions_is_refused(published, command, text_file):
    path = text_file(json.dumps({"text": "a dog.", "source_prefix": "a dog " * 80}))
    assert "line 1: its source prefix" in command(f"translate -m {published('marian')} -i {path} --json-input").err


def test_a_tuned_model_that_is_not_told_its_languages_warns_of_others(published, run, caplog):
    for name in ("marian", "t5"):
        (tuned := run.beside(name)).train(tuning(published(name), "--max-updates 1"))
        caplog.clear()
        sockeye_like.load(tuned.folder, target_lang="deu")
        assert "en to de" not in caplog.text
        sockeye_like.load(tuned.folder, target_lang="fr")
        assert bool(re.search("en to de.*en to fr", caplog.text)) == (name == "marian")


def test_a_lexicon_takes_the_columns_of_the_models_languages(published, run, command, text_file, tmp_path):
    run.train(tuning(published("marian"), "--max-updates 1"))
    corpus = text_file("de\ten\n" + "".join(f"{target}\t{source}\n" for source, target in pairs(24)), "pairs.tsv")
    for name, text in (
        ("one", f"--corpus {corpus}"),
        ("other", f"-s {run.corpus}/train.src -t {run.corpus}/train.trg"),
    ):
        assert command(f"lexicon create -m {run.folder} {text} -k 3 -o {tmp_path / name}").status == 0
    assert (tmp_path / "one").read_bytes() == (tmp_path / "other").read_bytes()


def test_a_language_model_with_a_language_has_a_teacher(published, run):
    words = run.words(f"--task lm --target-lang de --finetune {published('gpt2')} --teacher-model {published('gpt2')}")
    assert sockeye_like.train.train([*words[2:4], *words[6:], "--max-updates", "1"]).updates == 1


@pytest.mark.parametrize("name", ["marian", "gpt2"])
def test_ctranslate2_lists_no_translation_twice(name, published):
    model = sockeye_like.load(published(name), source_lang="en", target_lang="de", engine="ctranslate2")
    for found in model.nbest(["a dog."] * 2, 4, max_output_length=2, target_prefixes=["", "der Hund"]):
        assert len({result.tokens for result in found}) == len(found)


def test_an_export_of_marian_never_gives_padding_in_plain_ctranslate2(published, command, tmp_path):
    assert command(f"export -m {published('marian')} -o {tmp_path}/fast").status == 0
    (scored,) = ctranslate2.Translator(f"{tmp_path}/fast").score_batch([["</s>"]], [["<pad>"]])
    padding, end = scored.log_probs
    assert padding < -1000 and end > -10


def test_a_vocabulary_may_have_a_piece_named_path(published, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(published("marian"))
    old = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    assert write_tokenizer(tokenizer, [*old, "path"], len(old), [], {}, tmp_path).get_vocab()["path"] == len(old)


def test_half_precision_keeps_the_rotary_frequencies(published):
    (model,) = sockeye_like.load(published("llama"), dtype="bfloat16")._inference._translator.engine.models
    theirs = transformers.AutoModelForCausalLM.from_pretrained(published("llama"), dtype=torch.bfloat16)
    torch.testing.assert_close(dict(model.named_buffers()), dict(theirs.named_buffers()), rtol=0, atol=0)
