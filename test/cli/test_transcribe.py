import json
import re
import shutil
import tracemalloc

import jiwer
import numpy as np
import pytest
import soundfile
import torch

from sockeye_like import UserError, load
from sockeye_like.audio import sound
from sockeye_like.audio.sound import resampled
from sockeye_like.demos.speech import WORDS, sing, write_recordings
from test.helpers.media import encode
from test.helpers.speech import OBJECTIVES, SpeechRun, assert_keeps, refusal, write_corpus

# One worker trains each model once.
pytestmark = pytest.mark.xdist_group("transcribe")


@pytest.fixture
def run(tmp_path):
    return SpeechRun(write_corpus(tmp_path / "corpus", 24), tmp_path / "model")


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_each_objective_learns_the_task_under_each_search(learned, tmp_path, command, objective):
    texts, folder = write_recordings(tmp_path / "unseen.tsv", 30, seed=2), learned(objective).folder
    for search in ("-b 1", "", "--ctc-weight 1"):
        lines = command(f"transcribe -m {folder} -i {tmp_path}/unseen.tsv {search}").lines
        # Greedy search misses a label whose probability a transducer or CTC-CRF has spread over several frames.
        most = {"transducer": 0.15, "ctc-crf": 0.1}.get(objective, 0.05) if search == "-b 1" else 0.05
        assert jiwer.wer(texts, lines) < most, search
    model = load(folder)
    alone, batched = (model.transcriptions(tmp_path / "unseen.tsv", batch_size=size) for size in (1, 30))
    assert [result.words for result in alone] == [result.words for result in batched]
    assert [result.score for result in alone] == pytest.approx([result.score for result in batched], abs=1e-3)


def test_rescoring_mixes_the_scores_that_each_output_gives_alone(learned, tmp_path, monkeypatch):
    # A second decoding adds a score of its own.
    monkeypatch.setattr(
        "sockeye_like.inference.speech.transcriber.with_skipped_speech", lambda _, results, *__: results
    )
    write_recordings(tmp_path / "unseen.tsv", 6, seed=2)
    model = load(learned("transducer").folder)
    of_transducer, mixed, of_ctc = (
        model.transcriptions(tmp_path / "unseen.tsv", ctc_weight=weight, beam_size=30) for weight in (0, 0.25, 1)
    )
    agreed = [row for row in zip(of_transducer, mixed, of_ctc, strict=True) if row[0].text == row[2].text]
    assert len(agreed) >= 3
    for first, both, second in agreed:
        assert (both.text, both.score) == (
            first.text,
            pytest.approx(0.75 * first.score + 0.25 * second.score, abs=0.02),
        )


def test_the_checkpoint_decoder_agrees_with_transcribe(learned):
    run = learned("attention")
    texts = load(run.folder, checkpoint=1).transcribe(run.corpus / "val.tsv", beam_size=1)
    assert texts == (run.folder / "decode.output.0.00001").read_text().splitlines()
    references = (run.folder / "decode.target.0").read_text().splitlines()
    assert run.column("wer-val")[0] == pytest.approx(100 * jiwer.wer(references, texts))


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_long_recording_gets_its_words_and_their_times(learned, tmp_path, command, objective):
    random = np.random.default_rng(3)
    digits = random.integers(0, 10, 40).tolist()
    parts = [sing([digit], random, 8000) for digit in digits]
    soundfile.write(tmp_path / "long.flac", np.concatenate(parts), 8000)
    (line,) = command(f"transcribe -m {learned(objective).folder} {tmp_path}/long.flac --output-type json").lines
    found, ends = json.loads(line), np.cumsum([len(part) for part in parts]) / 8000
    assert found["id"].endswith("long.flac") and found["score"] > 0
    assert jiwer.wer(" ".join(WORDS[digit] for digit in digits), found["text"]) <= 0.1
    spoken = [WORDS[digits[ends.searchsorted((word["start"] + word["end"]) / 2)]] for word in found["words"]]
    assert jiwer.wer(" ".join(spoken), found["text"]) <= 0.1


@pytest.mark.long
@pytest.mark.parametrize("objective", ["ctc", "ctc-crf"])
@pytest.mark.parametrize("level", [0.001, 0.0], ids=["hum", "silence"])
def test_memory_does_not_grow_with_the_recording(learned, tmp_path, monkeypatch, objective, level):
    model, peaks = load(learned(objective).folder), []
    # Silence waits for what follows it: for up to 4.4 minutes at this rate, and here for a quarter of that.
    (look_ahead,) = sound.mixed.__defaults__
    monkeypatch.setattr(sound.mixed, "__defaults__", (look_ahead // 4,))
    for minutes in (2, 5):
        soundfile.write(tmp_path / "a.wav", np.full(minutes * 60 * 8000, level), 8000)
        tracemalloc.start()
        model.transcribe([tmp_path / "a.wav"], beam_size=1, batch_size=4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_short_and_unreadable_recordings_keep_their_lines(learned, tmp_path, command):
    soundfile.write(tmp_path / "short.wav", np.zeros(50), 8000)
    soundfile.write(tmp_path / "good.wav", sing([4, 2], np.random.default_rng(0), 8000), 8000)
    folder = shutil.copytree(learned("ctc").folder, tmp_path / "moved")
    result = command(f"transcribe -m {folder} {tmp_path}/short.wav {tmp_path}/good.wav")
    assert result.lines == ["", "four two"] and "short.wav" in result.err
    (tmp_path / "a.csv").write_text("audio,start\nmissing.wav,\ngood.wav,\ngood.wav,99\n")
    result = command(f"transcribe -m {folder} -i {tmp_path}/a.csv")
    assert (result.status, result.out) == (2, "\nfour two\n\n")
    assert re.search(r"line 2: .*missing\.wav(?s:.*)line 4: .*good\.wav.* 99", result.err)
    assert_keeps(tmp_path / "good.wav", command, f"transcribe -m {folder} -i {tmp_path}/a.csv -o")


def test_arrays(learned):
    model, samples = load(learned("ctc").folder), sing([9, 0], np.random.default_rng(0), 8000)
    high = resampled(samples, 8000, 48000)
    arrays = [high, np.stack((high, high), 1), (high * 32767).astype(np.int16)]
    assert model.transcribe(arrays, sample_rate=48000) == ["nine zero"] * 3
    for audio, settings, message in (
        ([high], {}, "sample_rate"),
        (high, {"sample_rate": 48000}, r"\[samples\]"),
        ([np.stack((high, high))], {"sample_rate": 48000}, r"\(samples, channels\)"),
        ([high, high * np.nan], {"sample_rate": 48000}, "Recording 2: .*not finite"),
        ([high], {"sample_rate": 48000, "ctc_weight": 0.5}, "--ctc-weight"),
    ):
        with pytest.raises(UserError, match=message):
            model.transcribe(audio, **settings)


def test_a_model_of_the_other_task_is_refused_with_the_right_command(learned, trained, command, text_file):
    speech = learned("ctc").folder
    assert "transcribe" in refusal(command(f"translate -m {speech} -i {text_file('a')}"))
    assert "translate" in refusal(command(f"transcribe -m {trained.folder} a.wav"))
    with pytest.raises(UserError, match="transcribe"):
        load(speech).translate(["a"])
    with pytest.raises(UserError, match="translate"):
        load(trained.folder).transcribe(["a.wav"])


def test_a_language_model_joins_an_attention_decoder(learned, run, command, text_file):
    speech, text, tune = (
        learned("attention").folder,
        text_file("one one\n" * 20),
        sing([5], np.random.default_rng(0), 8000),
    )
    shape = "--num-layers 1 --transformer-model-size 16 --max-updates 30 --initial-learning-rate 0.02"
    line = f"train --task lm -t {text} -vt {text} --target-vocab {speech}/vocab.trg.0.json -o {run.folder} {shape}"
    assert command(line).status == 0
    found = [load(speech).transcribe([tune], sample_rate=8000, lm=run.folder, lm_weight=weight) for weight in (0, 50)]
    assert found == [["five"], ["one one"]]
    with pytest.raises(UserError, match="ARPA"):
        load(learned("ctc").folder).transcribe([tune], sample_rate=8000, lm=run.folder)


def test_fine_tuning_takes_the_task_and_gains_a_word(learned, run, command):
    base = learned("ctc")
    with (run.corpus / "train.tsv").open("a") as manifest:
        manifest.write("train/0.wav\tnew\n")
    flags = f"--finetune {base.folder} --extend-vocab --fixed-param-strategy all_except_output_proj --max-updates 2"
    assert command(f"train {' '.join(run.words()[:6])} {flags} --optimized-metric wer").status == 0
    old, new = base.weights("params.best"), run.weights()
    assert run.column("wer-val")[0] < 10 and len(new["ctc.bias"]) == len(old["ctc.bias"]) + 1
    assert all(torch.equal(old[name], new[name]) for name in old if not name.startswith("ctc."))


def test_averaging_by_word_error_rate(learned, command, tmp_path):
    folder = shutil.copytree(learned("ctc").folder, tmp_path / "copy", symlinks=True)
    assert command(f"average {folder} -n 2 --metric wer -o {folder}/params.best").status == 0
    assert load(folder).transcribe([sing([5], np.random.default_rng(0), 8000)], sample_rate=8000) == ["five"]


def joined(path, count, seed=3):
    """Digits with pauses of any length between them. Returns each one's word, start and end."""
    random, parts, words = np.random.default_rng(seed), [np.zeros(4000)], []
    for digit in random.integers(0, 10, count).tolist():
        tune, start = sing([digit], random, 8000), sum(map(len, parts))
        loud = np.flatnonzero(np.abs(tune) > 0.02)
        words.append((WORDS[digit], (start + loud[0]) / 8000, (start + loud[-1]) / 8000))
        parts += [tune, random.normal(0, 0.003, random.choice([0, 0, 2000]))]
    soundfile.write(path, np.concatenate(parts), 8000)
    return words


def times_of(words):
    return np.array([(word["start"], word["end"]) for word in words])


@pytest.mark.parametrize("objective", ["ctc", "ctc-crf", "attention"])
def test_aligned_words_span_their_sound_and_keep_their_spelling(learned, tmp_path, command, objective):
    said = joined(tmp_path / "long.wav", 60)
    # The transcript lacks the first words, and has one that the model cannot form.
    listed = [f"{word.title()}," for word, *_ in said[5:]]
    (tmp_path / "long.txt").write_text("\n".join([*listed[:9], "xyz", *listed[9:]]))
    result = command(f"transcribe -m {learned(objective).folder} --align {tmp_path}/long.wav")
    words = json.loads(result.lines[0])["words"]
    assert words.pop(9)["confidence"] == 0 and re.search(" 1 .* 56 .*'xyz'", result.err)
    assert [word["text"] for word in words] == listed and np.median([word["confidence"] for word in words]) > 0.8
    errors = np.abs(times_of(words) - [times for _, *times in said[5:]])
    assert np.mean(errors < 0.04) > 0.9


def test_recognized_words_span_their_sound_and_make_subtitles(learned, tmp_path, command):
    line, said = f"transcribe -m {learned('ctc').folder}", joined(tmp_path / "a.wav", 5)
    words = json.loads(command(f"{line} {tmp_path}/a.wav --output-type json").lines[0])["words"]
    np.testing.assert_allclose(times_of(words), [times for _, *times in said], atol=0.04)
    assert all(0.5 < word["confidence"] <= 1 for word in words)
    number, times, text, _ = command(f"{line} {tmp_path}/a.wav --output-type srt").lines
    assert (number, text) == ("1", " ".join(word for word, *_ in said))
    assert times.startswith(f"00:00:00,{1000 * words[0]['start']:.0f} --> ")
    (tmp_path / "more").mkdir()
    # Lossless, since the tiny model has never heard what AAC does to a tone
    samples, _ = soundfile.read(tmp_path / "a.wav", dtype="float32")
    encode(tmp_path / "more" / "b.mp4", samples, 8000, "alac", video=True)
    assert "--output" in refusal(command(f"{line} {tmp_path} --output-type vtt"))
    assert command(f"{line} {tmp_path} --output-type vtt -o {tmp_path}").status == 0
    assert [(tmp_path / name).read_text().splitlines()[3] for name in ("a.vtt", "more/b.vtt")] == [text] * 2


def test_transcripts_from_python_and_what_cannot_be_aligned(learned, tmp_path, command):
    folder, samples = learned("ctc").folder, sing([4, 2], np.random.default_rng(0), 8000)
    (found,) = load(folder).transcriptions([samples], sample_rate=8000, transcripts=["FOUR nine"])
    assert found.text == "FOUR nine" and found.words[0].confidence > 0.5 > found.words[1].confidence
    with pytest.raises(UserError, match="Recording 1.* 99 "):
        load(folder).transcribe([samples], sample_rate=8000, transcripts=["one " * 99])
    soundfile.write(tmp_path / "a.wav", samples, 8000)
    assert re.search(r"a\.wav.*transcript", refusal(command(f"transcribe -m {folder} --align {tmp_path}/a.wav")))
    assert "--beam-size" in refusal(command(f"transcribe -m {folder} --align -b 2 {tmp_path}/a.wav"))


def test_channels_and_warnings(learned, tmp_path, command):
    line, samples = f"transcribe -m {learned('ctc').folder}", sing([4, 2], np.random.default_rng(0), 8000)
    soundfile.write(tmp_path / "a.wav", np.stack((samples, -samples), 1), 8000, "FLOAT")
    soundfile.write(tmp_path / "loud.wav", samples * 2**15, 8000, "FLOAT")
    soundfile.write(tmp_path / "faint.wav", samples / 2**15, 8000, "FLOAT")
    soundfile.write(tmp_path / "silent.wav", samples * 0, 8000)
    result = command(f"{line} {tmp_path}/a.wav {tmp_path}/loud.wav {tmp_path}/faint.wav {tmp_path}/silent.wav")
    assert result.lines[:3] == ["four two"] * 3 and "silent.wav" in result.err and "faint.wav" not in result.err
    result = command(f"{line} {tmp_path}/a.wav {tmp_path}/none.wav --channel 1")
    assert result.out == "four two\n\n" and re.search(r"\b1 recording\b", refusal(result))
