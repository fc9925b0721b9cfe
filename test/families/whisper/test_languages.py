"""Several languages in one run, and speech translation."""

import json
import math

import jiwer
import numpy as np
import openai
import pytest
import torch

from sockeye_like import Interrupted, Metric, UserError, load
from sockeye_like.families.whisper.recognizer import WhisperRecognizer
from sockeye_like.families.whisper.task import WhisperTask
from test.helpers import hf_speech
from test.helpers.faults import signalled_after
from test.helpers.hf_speech import RATE, Oracle, SpeechTuning, recordings
from test.helpers.http_server import KEY, serving
from test.helpers.runs import assert_same_run
from test.helpers.speech import with_columns

GREEDY = {"sample_rate": RATE, "beam_size": 1}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return hf_speech.build("whisper", tmp_path_factory.mktemp("published") / "whisper")


@pytest.fixture
def run(tmp_path):
    return SpeechTuning(hf_speech.write_corpus(tmp_path), tmp_path / "model")


def labelled(run, *languages, **more):
    paths = [with_columns(run.corpus / f"{part}.tsv", language=languages, **more) for part in ("train", "val")]
    return f"--manifest {paths[0]} --validation-manifest {paths[1]}"


def sounds_of(run):
    return [samples for samples, _ in recordings(run.corpus / "val.tsv")]


def beginnings(texts):
    """Random weights loop, and transformers does not cut loops."""
    return [text[:15] for text in texts]


@pytest.fixture
def rows_trained(monkeypatch):
    """The decoder's input of each row."""
    rows, inputs = [], WhisperTask.inputs

    def noting(self, batch, training):
        rows.extend(batch.ids.tolist() * training)
        return inputs(self, batch, training)

    monkeypatch.setattr(WhisperTask, "inputs", noting)
    return rows


@pytest.mark.parametrize("target", [None, "de"])
def test_each_row_has_the_tokens_of_its_language_and_task(whisper, run, target):
    """A row that is spoken in the target language is transcribed."""
    data = labelled(run, "English", "de-DE", "zho", translation=["six"]) + f" --target-lang {target}" * bool(target)
    run.train(f"--finetune {whisper} {data} --full-window-share 1 --max-updates 1 --initial-learning-rate 1e-12")
    losses = [
        Oracle(whisper, code, "translate").loss(samples, "six")
        if target and code != target
        else Oracle(whisper, code).loss(samples, text)
        for code, (samples, text) in zip(("en", "de", "zh"), recordings(run.corpus / "val.tsv"), strict=True)
    ]
    total, count = np.sum(losses, 0)
    assert math.log(run.column("perplexity-val")[0]) == pytest.approx(total / count, rel=5e-4)


@pytest.mark.parametrize("order", ["shuffled", "random"])
def test_a_window_has_one_language(whisper, run, rows_trained, order):
    data = labelled(run, "en", "de", translation=["one", "two"])
    run.train(
        f"--finetune {whisper} {data} --target-lang zh --full-window-share 1 --max-updates 6 --batch-order {order}"
    )
    tokenizer = Oracle(whisper).tokenizer
    texts = [
        (tokenizer.decode(row[1]), tokenizer.decode(row, skip_special_tokens=True).split()) for row in rows_trained
    ]
    assert {(code, word) for code, words in texts for word in words} == {("<|en|>", "one"), ("<|de|>", "two")}
    assert max(len(words) for _, words in texts) > 2


def test_manifests_have_their_languages_and_weights(whisper, run, rows_trained, command, tmp_path):
    training, validation = (f"{run.corpus}/{part}.tsv " * 2 for part in ("train", "val"))
    data = f"--finetune {whisper} --manifest {training} --source-lang de en"
    flags = f"--validation-manifest {validation} --corpus-weights 3 1 --full-window-share 0 --max-num-epochs 1"
    run.train(f"{data} {flags}")
    tokenizer = Oracle(whisper).tokenizer
    spoken = [tokenizer.decode(row[1]) for row in rows_trained if min(row) < tokenizer.eos_token_id]
    # Trial passes come before the epoch.
    assert sorted(spoken[-24:]) == ["<|de|>"] * 18 + ["<|en|>"] * 6 and "12 in de, 12 in en" in run.log
    assert command(f"prepare_data --task speech {data} -o {tmp_path}/prepared").status == 0
    (prepared := run.beside("again")).train(f"--finetune {whisper} --prepared-data {tmp_path}/prepared {flags}")
    assert_same_run(run, prepared)
    for more, message in (
        ("--corpus-weights 1 --validation-size 4", "each of the 2 manifests"),
        ("--source-lang zh --validation-size 4", "each of the 2 manifests"),
        ("--target-lang en de", "one --target-lang"),
        ("", "Each validation recording needs one of the run's languages: de, en"),
    ):
        with pytest.raises(UserError, match=message):
            run.beside("refused").train(f"{data} {more} --max-updates 1")


def test_checkpoints_score_each_language_and_a_resume_is_exact(whisper, run):
    flags, seen = f"--finetune {whisper} {labelled(run, 'de', 'zh')} --decode-and-evaluate -1 --max-updates 4", []
    spy = {"metrics": [Metric("spy", lambda *texts: seen.append(texts) or 0)]}
    (unbroken := run.beside("unbroken")).train(flags, **spy)
    outputs, references = seen[-1]
    for code, rows in (("de", slice(0, None, 2)), ("zh", slice(1, None, 2))):
        expected = 100 * jiwer.wer(references[rows], outputs[rows])
        assert unbroken.column(f"wer-{code}-val")[-1] == pytest.approx(expected)
    with signalled_after(3), pytest.raises(Interrupted):
        run.train(flags, **spy)
    run.train(flags, **spy)
    assert_same_run(run, unbroken)


def test_a_tuned_model_detects_among_its_languages_or_is_told(whisper, run, command):
    sounds, oracle = sounds_of(run), Oracle(whisper)
    favorite = load(whisper).transcriptions(sounds, **GREEDY)[0].language
    others = [code for code in ("en", "zh", "de") if code != favorite]
    run.train(f"--finetune {whisper} {labelled(run, *others)} --max-updates 1 --initial-learning-rate 1e-12")
    model, start = load(run.folder), torch.tensor([[oracle.network.config.decoder_start_token_id]])
    ids = oracle.tokenizer.convert_tokens_to_ids([f"<|{code}|>" for code in others])
    scores = oracle.network(**oracle.inputs(sounds), decoder_input_ids=start.expand(3, 1)).logits[:, 0, ids]
    assert [found.language for found in model.transcriptions(sounds, **GREEDY)] == [others[n] for n in scores.argmax(1)]
    assert {found.language for found in model.transcriptions(sounds, source_lang=favorite, **GREEDY)} == {favorite}
    for codes in (others, others[::-1]):
        manifest = with_columns(run.corpus / "val.tsv", language=codes)
        lines = command(f"transcribe -m {run.folder} -i {manifest} --output-type json -b 1").lines
        assert [json.loads(line)["language"] for line in lines] == [*codes, codes[0]]


def test_a_manifest_that_mixes_languages_without_naming_them_is_refused(whisper, run, monkeypatch):
    turns = iter([0, 0, 2] * 4)
    monkeypatch.setattr(WhisperRecognizer, "language_scores", lambda *_: 9 * torch.eye(3)[next(turns)])
    with pytest.raises(UserError, match="hears en and de in one manifest"):
        run.train(f"--finetune {whisper} --max-updates 1")
    with pytest.raises(UserError, match="rows of the manifest have no language"):
        run.beside("blank").train(f"--finetune {whisper} {labelled(run, 'en', 'de', '')} --max-updates 1")


def test_a_language_that_whisper_lacks_takes_over_a_token(whisper, run, rows_trained, command, tmp_path):
    flags = f"--finetune {whisper} {labelled(run, 'en', 'Irish', 'zh')}"
    with pytest.raises(UserError, match="does not have the language ga.*--extend-vocab"):
        run.beside("refused").train(f"{flags} --max-updates 1")
    for updates in (2, 4):
        run.train(f"{flags} --extend-vocab --max-updates {updates}")
    assert {Oracle(whisper).tokenizer.decode(row[1]) for row in rows_trained} == {"<|en|>", "<|de|>", "<|zh|>"}
    result = command(f"export -m {run.folder} -o {tmp_path}/theirs --format transformers --source-lang ga")
    assert "ga (give it as de)" in result.err
    found = load(tmp_path / "theirs").transcriptions(sounds_of(run), **GREEDY)
    assert beginnings(each.text for each in found) == beginnings(
        map(Oracle(tmp_path / "theirs").greedy, sounds_of(run))
    )
    assert found[0].language == "ga"
    with pytest.raises(UserError, match="does not have the language de"):
        load(run.folder, source_lang="de")


def test_untouched_it_translates_only_into_english(whisper, run):
    model, sounds = load(whisper, source_lang="de"), sounds_of(run)
    english, german = (beginnings(model.transcribe(sounds, target_lang=code, **GREEDY)) for code in ("en", None))
    assert german != english == beginnings(map(Oracle(whisper, "de", "translate").greedy, sounds))
    with pytest.raises(UserError, match="only into English"):
        model.transcribe(sounds, target_lang="zh", **GREEDY)
    config = json.loads((pruned := hf_speech.build("whisper", run.folder) / "config.json").read_text())
    pruned.write_text(json.dumps(config | {"decoder_layers": 1}))
    with pytest.raises(UserError, match="not trained to translate"):
        load(pruned.parent, target_lang="en")


@pytest.mark.long
def test_a_model_that_translates_does_so_in_its_exports_its_children_and_the_server(
    whisper, run, command, tmp_path, monkeypatch
):
    data, sounds = labelled(run, "en", translation=["ein Hund"]), sounds_of(run)
    flags = "--target-lang de --max-updates 150 --checkpoint-interval 150 --decode-and-evaluate -1"
    flags += " --config speech/finetune --amp false --max-num-epochs 99 --full-window-share 0"
    run.train(f"--finetune {whisper} {data} {flags}")
    assert run.column("chrf-val")[-1] == 100 and "bleu-val" in run.rows()[0] and "wer-val" not in run.rows()[0]
    for kind in ("transformers", "ctranslate2", "native"):
        assert command(f"export -m {run.folder} -o {tmp_path}/{kind} --format {kind} --dtype float32").status == 0
        assert load(tmp_path / kind).transcribe(sounds, **GREEDY) == ["ein Hund"] * 3
    generation = Oracle(tmp_path / "transformers").network.generation_config
    assert (generation.language, generation.task) == ("en", "translate")
    assert command(f"transcribe -m {run.folder} {run.corpus}/val/0.wav --output-type srt").lines[2] == "ein Hund"
    assert "only into de" in command(f"transcribe -m {run.folder} {run.corpus}/val/0.wav --target-lang en").err
    (child := run.beside("child")).train(f"--finetune {run.folder} {data} --max-updates 1 --decode-and-evaluate 1")
    assert "translated into de" in child.log

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    file = run.corpus / "val" / "0.wav"
    with (
        serving(f"-m {run.folder} {whisper} --greedy") as server,
        openai.OpenAI(base_url=f"{server.address}/v1", api_key=KEY, max_retries=0) as client,
    ):
        answer = client.audio.translations.create(file=file, model="model", response_format="verbose_json")
        assert (answer.text, answer.language) == ("ein Hund", "german")
        answer = client.audio.translations.create(file=file, model="whisper")
        assert [answer.text] == load(whisper).transcribe([file], target_lang="en", beam_size=1)
        with pytest.raises(openai.BadRequestError, match="/v1/audio/translations"):
            client.audio.transcriptions.create(file=file, model="model")
