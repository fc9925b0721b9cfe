"""Whisper and the wav2vec2 family beside transformers, and the trainer's guarantees on them."""

import functools
import json
import math
import shutil

import ctranslate2
import numpy as np
import pytest
import torch
import transformers

from sockeye_like import load
from sockeye_like.core.errors import UserError
from sockeye_like.families.speech.recognizer import timed_words
from sockeye_like.families.whisper import recognizer
from sockeye_like.families.whisper.model import WhisperAssets
from sockeye_like.families.whisper.recognizer import without_pauses
from sockeye_like.tokenizers.whisper import WhisperTokens
from sockeye_like.train import main, train
from test.helpers import hf_speech, processes, runs
from test.helpers.hf_speech import RATE, Oracle, SpeechTuning, recordings
from test.helpers.hf_text import numbered

AUGMENTED = (
    "--speed-perturbation 0.1 --gain-perturbation 6 --noise-share 0.5 --reverberation-share 0.5 --telephone-share 0.5"
)


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    return functools.cache(lambda name: hf_speech.build(name, tmp_path_factory.mktemp(name) / name))


@pytest.fixture(scope="session")
def sung(tmp_path_factory):
    return hf_speech.write_corpus(tmp_path_factory.mktemp("sung"))


@pytest.fixture
def run(sung, tmp_path):
    return SpeechTuning(sung, tmp_path / "model")


@pytest.fixture(scope="session")
def tuned_whisper(published, sung, tmp_path_factory):
    """It has learned enough to write letters."""
    run = SpeechTuning(sung, tmp_path_factory.mktemp("tuned") / "model")
    run.train(f"--finetune {published('whisper')} --source-lang de --max-updates 60 --checkpoint-interval 60")
    return run.folder


def sounds_of(corpus):
    return [samples for samples, _ in recordings(corpus / "val.tsv")]


@pytest.mark.parametrize("name", [name for name in hf_speech.FAMILIES if name != "headless"])
def test_the_loss_is_that_of_transformers(name, published, run):
    language = "de" if name == "whisper" else None
    more = f"--full-window-share 1 --source-lang {language or 'en'}" if "whisper" in name else ""
    run.train(f"--finetune {published(name)} {more} --max-updates 1 --batch-size 1")
    oracle = Oracle(published(name), language)
    total, count = np.sum([oracle.loss(*pair) for pair in recordings(run.corpus / "val.tsv")], 0)
    # Prepared samples are in half precision, and fill whole frames.
    assert math.log(run.column("perplexity-val")[0]) == pytest.approx(total / count, rel=5e-4)


@pytest.mark.parametrize("name", ["wav2vec2", "xls-r", "hubert", "wavlm", "data2vec", "unispeech", "conformer"])
def test_an_untouched_ctc_model_gives_the_text_of_transformers(name, published, sung):
    oracle, sounds = Oracle(published(name)), sounds_of(sung)
    ours = load(published(name)).transcribe(sounds, sample_rate=RATE, beam_size=1)
    assert all(ours) and ours == list(map(oracle.greedy, sounds))


def test_padding_changes_no_score_where_a_group_norm_meets_a_mask(published, sung, tmp_path):
    masked, sounds = shutil.copytree(published("wav2vec2"), tmp_path / "masked"), sounds_of(sung)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(masked)
    together, alone = (load(masked).transcriptions(sounds, sample_rate=RATE, batch_size=size) for size in (3, 1))
    assert [result.score for result in together] == pytest.approx([result.score for result in alone], rel=1e-4)


@pytest.mark.parametrize("blank", ["<s>", "[PAD]"])
def test_the_blank_is_the_tokenizers_padding_whatever_its_name(blank, published, sung, tmp_path):
    """Models from fairseq have <s> for it, and a <pad> that is never emitted."""
    renamed, sounds = shutil.copytree(published("wav2vec2"), tmp_path / "renamed"), sounds_of(sung)
    tokens = numbered(tmp_path / "vocab.json", (blank, "<pad>", "</s>", "<unk>", "|", *hf_speech.LETTERS))
    transformers.Wav2Vec2CTCTokenizer(tokens, pad_token=blank).save_pretrained(renamed)
    ours = load(renamed).transcribe(sounds, sample_rate=RATE, beam_size=1)
    assert ours == list(map(Oracle(published("wav2vec2")).greedy, sounds))


@pytest.mark.parametrize("settings", [None, {"alignment_heads": [[7, 0], [1, 9]]}, {"language": "german"}])
def test_whispers_generation_settings_may_be_missing_stale_or_name_a_language(
    settings, published, sung, command, tmp_path
):
    path = shutil.copytree(published("whisper"), tmp_path / "odd") / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings)) if settings else path.unlink()
    result = command(f"export -m {path.parent} -o {tmp_path}/fast")
    assert result.status == 0 and ("for the language de" in result.err) == ("language" in (settings or {}))
    # CTranslate2 detects a language only with a vocabulary of the published size.
    search = {"sample_rate": RATE, "beam_size": 1} | ({} if "language" in (settings or {}) else {"source_lang": "de"})
    found = [
        load(folder).transcriptions(sounds_of(sung)[:1], **search)[0] for folder in (path.parent, tmp_path / "fast")
    ]
    (german,) = load(path.parent, source_lang="de").transcriptions(sounds_of(sung)[:1], **search)
    assert found[0] == german and found[1].words


def test_an_english_only_whisper_is_known_without_generation_settings(published):
    tokenizer, generation = Oracle(published("whisper")).tokenizer, transformers.GenerationConfig()
    english, multilingual = (
        WhisperTokens(tokenizer, generation, transformers.WhisperConfig(vocab_size=size)) for size in (51864, 51865)
    )
    assert english.prompt("en", None) == [english.start, english.no_times] and len(multilingual.prompt("en", None)) == 4


def test_whisper_gives_the_same_text_here_in_transformers_and_in_ctranslate2(tuned_whisper, sung, command, tmp_path):
    sounds = sounds_of(sung)
    ours = load(tuned_whisper).transcribe(sounds, sample_rate=RATE, beam_size=1)
    assert command(f"export -m {tuned_whisper} -o {tmp_path}/theirs --format transformers").status == 0
    # The language is not asked for: the export has it.
    oracle = Oracle(tmp_path / "theirs")
    assert all(ours) and ours == list(map(oracle.greedy, sounds))
    assert load(tmp_path / "theirs").transcribe(sounds, sample_rate=RATE, beam_size=1) == ours
    assert oracle.network.generation_config.begin_suppress_tokens == [5], "it may end at once, on silence"

    assert command(f"export -m {tuned_whisper} -o {tmp_path}/fast --dtype float32").status == 0
    features = ctranslate2.StorageView.from_array(oracle.inputs(sounds).input_features.contiguous().numpy())
    prompt = ["<|startoftranscript|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
    times = range(oracle.network.generation_config.no_timestamps_token_id + 1, len(oracle.tokenizer))
    found = ctranslate2.models.Whisper(f"{tmp_path}/fast").generate(
        features, [prompt] * len(sounds), beam_size=1, max_length=2 * (48 - len(prompt)), suppress_tokens=[-1, *times]
    )
    assert [" ".join(oracle.tokenizer.decode(result.sequences_ids[0]).split()) for result in found] == ours
    found = load(tmp_path / "fast").transcriptions(sounds, sample_rate=RATE, beam_size=1)
    for result, text, sound in zip(found, ours, sounds, strict=True):
        # CTranslate2 writes fewer tokens at once, and this model does not end its text.
        assert (
            result.text and result.text[:5] == text[:5] and " ".join(word.text for word in result.words) == result.text
        )
        times = [time for word in result.words for time in (word.start, word.end)]
        assert times == sorted(times) and 0 < times[-1] <= len(sound) / RATE
    assert command(f"export -m {tuned_whisper} -o {tmp_path}/native --format native").status == 0
    assert load(tmp_path / "native").transcribe(sounds, sample_rate=RATE, beam_size=1) == ours


@pytest.mark.parametrize("program", ["native", "ctranslate2"])
def test_only_a_tuned_whisper_gets_short_windows_and_only_where_it_is_sure(
    program, tuned_whisper, published, sung, command, tmp_path, monkeypatch
):
    sounds, windows, log_mel = [sound[: RATE // 2] for sound in sounds_of(sung)], [], WhisperAssets.log_mel
    monkeypatch.setattr(WhisperAssets, "log_mel", lambda *given: windows.append(given[2]) or log_mel(*given))
    monkeypatch.setattr(recognizer, "_PADDING_SECONDS", 0.32)
    # This model never ends its text.
    monkeypatch.setattr(recognizer.BaseWhisperRecognizer, "limit", lambda *_: 6)

    def heard_in(folder, is_sure, **settings):
        monkeypatch.setattr(recognizer, "_is_sure", lambda _: is_sure)
        windows.clear()
        return load(folder).transcribe(sounds, sample_rate=RATE, source_lang="de", **settings), set(windows)

    for name, model in (("tuned", tuned_whisper), ("untouched", published("whisper"))):
        form = "transformers" if (name, program) == ("untouched", "native") else program
        assert command(f"export -m {model} -o {tmp_path / name} --format {form}").status == 0
    short, full = round(0.96 * RATE), hf_speech.WINDOW_SECONDS * RATE
    texts, used = heard_in(tmp_path / "tuned", True)
    assert short in used and full not in used and heard_in(tmp_path / "tuned", True, batch_size=1)[0] == texts
    assert heard_in(tmp_path / "tuned", False)[1] >= {short, full}
    assert heard_in(tmp_path / "untouched", True)[1] == {full}


def test_whisper_takes_a_long_recording_with_times_in_order(tuned_whisper, sung):
    long = np.concatenate([part for sound in sounds_of(sung) * 3 for part in (sound, np.zeros(RATE, np.float32))])
    (found,) = load(tuned_whisper).transcriptions([long], sample_rate=RATE, beam_size=2)
    times = [time for word in found.words for time in (word.start, word.end)]
    assert times == sorted(times) and 2 * hf_speech.WINDOW_SECONDS < times[-1] <= len(long) / RATE
    assert " ".join(word.text for word in found.words) == found.text
    assert all(0 <= word.confidence <= 1 for word in found.words)


def test_whispers_words_take_in_no_pause():
    texts, words = [" Yes", ".", " Rub", "out", "!", '"', " no"], [("Yes.", 0, 1), ('Rubout!"', 2, 5), ("no", 6, 6)]
    warped = [(0, 49), (50, 99), (100, 199), (200, 229), (230, 259), (260, 299), (300, 309)]
    timed = timed_words(words, without_pauses(warped, words, texts), [1] * 7, 1)
    assert [(word.start, word.end) for word in timed] == [(34, 50), (184, 230), (300, 310)]


@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_silence_and_hiss_give_no_words(name, published):
    hiss = np.random.default_rng(0).normal(0, 0.01, RATE)
    assert load(published(name)).transcribe([np.zeros(RATE), hiss], sample_rate=RATE) == ["", ""]


@pytest.mark.parametrize(
    ("name", "more"),
    [
        ("whisper", f"{AUGMENTED} --ema-decay 0.9 --full-window-share 0.5"),
        ("whisper-english", "--lora-rank 2 --lora-base-dtype bfloat16 --decode-and-evaluate 1"),
        ("wav2vec2", f"{AUGMENTED} --amp --amp-dtype bfloat16 --amp-level O2 --decode-and-evaluate 1"),
        ("xls-r", "--lora-rank 2 --activation-checkpointing"),
        ("conformer", "--lora-rank 2 --lora-base-dtype bfloat16 --decode-and-evaluate 1"),
        ("conformer", "--amp --amp-dtype bfloat16 --amp-level O2 --decode-and-evaluate 1"),
    ],
)
def test_a_resume_is_exact_and_needs_only_its_own_folder(name, more, published, run, tmp_path):
    parent, broken = shutil.copytree(published(name), tmp_path / "parent"), run.beside("broken")
    run.train(f"--finetune {parent} {more} --max-updates 4")
    broken.train(f"--finetune {parent} {more} --max-updates 2")
    for path in parent.glob("*.*"):
        path.write_text("Another model is here now.")
    broken.train(f"--finetune {parent} {more} --max-updates 4")
    runs.assert_same_run(run, broken)
    assert run.column("perplexity-val")[-1] < run.column("perplexity-val")[0] and "failed" not in run.log
    assert len(load(run.folder).transcribe(sounds_of(run.corpus)[:1], sample_rate=RATE, beam_size=1)) == 1


@pytest.mark.parametrize("name", [name for name in hf_speech.FAMILIES if name not in ("headless", "whisper-english")])
def test_every_adapter_runs(name, published, run):
    run.train(f"--finetune {published(name)} --lora-rank 2 --max-updates 2")
    adapters = {key: tensor for key, tensor in run.weights().items() if "lora_B" in key}
    assert adapters and not [key for key, tensor in adapters.items() if not tensor.any()]
    if name == "wavlm":
        with pytest.raises(UserError, match="--lora-targets.*WavLM.*q_proj"):
            run.beside("refused").train(f"--finetune {published(name)} --lora-rank 2 --lora-targets q_proj")


@pytest.mark.long
@pytest.mark.parametrize("name", ["whisper", "wav2vec2"])
def test_two_workers_give_the_model_of_one(name, published, run):
    """wav2vec2 drops other layers and masks other frames on each worker."""
    flags, shared = f"--finetune {published(name)} --optimizer sgd --max-updates 2", run.beside("shared")
    run.train(f"{flags} --update-interval 2")
    processes.succeed(2, main, shared.words(flags))
    runs.assert_close_run(run, shared)


@pytest.mark.parametrize("share", [0, 1])
def test_whispers_rows_are_the_same_however_a_global_batch_is_cut(share, published, run, monkeypatch):
    flags = f"--finetune {published('whisper')} {AUGMENTED} --full-window-share {share} --optimizer sgd --max-updates 3"

    def tune(run):
        words = run.words(f"{flags} --source-lang en --execution eager")
        train([word.replace("--batch-size", "--global-batch-size") for word in words])

    tune(whole := run.beside("whole"))
    monkeypatch.setattr("sockeye_like.tasks.speech.job._LARGEST_CPU_PASS", 1)
    tune(run)
    runs.assert_close_run(run, whole)


@pytest.mark.parametrize(("name", "other"), [("whisper", "wav2vec2"), ("wav2vec2", "whisper")])
def test_prepared_data_gives_the_same_run(name, other, published, run, command, tmp_path):
    flags, second = f"--finetune {published(name)}", run.beside("second")
    prepared = command(f"prepare_data --task speech --manifest {run.corpus}/train.tsv -o {tmp_path}/data {flags}")
    assert prepared.status == 0
    run.train(f"{flags} --max-updates 2")
    second.train(f"{flags} --max-updates 2 --prepared-data {tmp_path}/data")
    runs.assert_same_run(run, second)
    for wrong, message in (("", "data.*--finetune"), (f"--finetune {published(other)}", "units.*--finetune")):
        with pytest.raises(UserError, match=message):
            run.beside("wrong").train(f"{wrong} --prepared-data {tmp_path}/data")


@pytest.mark.parametrize(("name", "more"), [("headless", ""), ("xls-r", "--extend-vocab --lora-rank 2")])
def test_a_new_alphabet_is_learned_searched_with_ngrams_and_exported(name, more, published, tmp_path, command):
    run = SpeechTuning(hf_speech.write_corpus(tmp_path), tmp_path / "model")
    for part in ("train.tsv", "val.tsv"):
        (tmp_path / part).write_text((tmp_path / part).read_text().replace("one", "один"))
    run.train(f"--finetune {published(name)} {more} --max-updates 2")
    assert set("один") <= set(json.loads((run.folder / "vocab.trg.0.json").read_text()))
    assert run.log.count("0.00% unknown") == 2

    model, sounds = load(run.folder), sounds_of(tmp_path)
    assert command(f"export -m {run.folder} -o {tmp_path}/theirs --format transformers").status == 0
    oracle = Oracle(tmp_path / "theirs")
    assert model.transcribe(sounds, sample_rate=RATE, beam_size=1) == list(map(oracle.greedy, sounds))
    total, count = np.sum([oracle.loss(*pair) for pair in recordings(tmp_path / "val.tsv")], 0)
    assert math.log(run.column("perplexity-val")[-1]) == pytest.approx(total / count, rel=0.02)

    (tmp_path / "lm.arpa").write_text("\\data\\\nngram 1=2\n\\1-grams:\n-1 один\n-1 two\n\\end\\\n")
    (tmp_path / "words").write_text("один\ntwo\n")
    found = model.transcribe(sounds, sample_rate=RATE, lm=tmp_path / "lm.arpa", lexicon=tmp_path / "words")
    assert set() < set(" ".join(found).split()) <= {"один", "two"}


def test_the_preset_trains_whisper_in_the_language_that_it_hears(published, sung, tmp_path):
    class WithPreset(SpeechTuning):
        usual_flags = "--config speech/finetune --max-num-epochs 1 --decode-and-evaluate 1"

    run, oracle = WithPreset(sung, tmp_path / "model"), Oracle(published("whisper"))
    run.train(f"--finetune {published('whisper')}")
    heard = {
        oracle.tokenizer.decode(oracle.network.detect_language(oracle.inputs(samples).input_features)).strip("<|>")
        for samples, _ in recordings(sung / "train.tsv")
    }
    assert any(f"Language: {code}" in run.log for code in heard) and None not in run.column("wer-val")


def test_a_tuned_model_is_a_parent_like_any_other(tuned_whisper, run):
    run.train(f"--finetune {tuned_whisper} --max-updates 1")
    assert "Language: de" in run.log
    torch.testing.assert_close(run.weights("params.00001"), torch.load(tuned_whisper / "params.best"))


def test_errors_name_the_cause(published, run, command, tmp_path):
    whisper, wav2vec2, audio = published("whisper"), published("wav2vec2"), run.corpus / "val" / "0.wav"
    for flags, message in (
        (f"--finetune {whisper} --objective transducer", "--objective"),
        (f"--finetune {whisper} --source-lang fr", "language fr.*--extend-vocab"),
        (f"--finetune {wav2vec2} --time-masks 2", "--time-masks"),
    ):
        with pytest.raises(UserError, match=message):
            run.train(flags)
    for line, message in (
        (f"transcribe -m {published('headless')} {audio}", "--finetune"),
        (f"transcribe -m {whisper} {audio} --align", "--align"),
        (f"transcribe -m {whisper} {audio} --word-bonus 1", "--word-bonus"),
        (f"transcribe -m {whisper} {audio} --streaming", "--chunk-frames"),
        (f"transcribe -m {wav2vec2} {audio} --source-lang en", "Whisper"),
        (f"translate -m {whisper} -i {audio}", "transcribe"),
        (f"export -m {wav2vec2} -o {tmp_path}/fast", "--format transformers"),
    ):
        result = command(line)
        assert result.status == 2 and message in result.err, line
