import itertools
import json
import os
import pty
import subprocess
import sys

import jiwer
import numpy as np
import pytest
import soundfile

from sockeye_like import UserError, load
from sockeye_like.audio.features import filterbank
from sockeye_like.demos.speech import WORDS, sing
from sockeye_like.families.asr.config import AsrModel
from sockeye_like.families.asr.recognizer import AsrDecoder
from sockeye_like.families.speech.search_options import RecognitionOptions
from sockeye_like.storage.model_dir import ModelDir
from test.helpers.speech import refusal

pytestmark = pytest.mark.xdist_group("transcribe")


def song(count, rate=8000):
    random = np.random.default_rng(count)
    digits = random.integers(0, 10, count).tolist()
    return " ".join(WORDS[digit] for digit in digits), sing(digits, random, rate).astype(np.float32)


@pytest.mark.parametrize(("rate", "has_lexicon"), [(8000, True), (22050, False)])
def test_a_stream_equals_the_batch_however_it_is_cut(learned, text_file, rate, has_lexicon):
    model, (text, samples) = load(learned("ctc-crf").folder), song(45, rate)
    search = {"lexicon": text_file("\n".join(WORDS))} if has_lexicon else {}
    (whole,) = model.transcriptions([samples], sample_rate=rate, **search)
    assert jiwer.wer(text, whole.text) < 0.1
    for pieces in (3, 700):
        stream, cuts = (
            model.stream(sample_rate=rate, **search),
            np.random.default_rng(0).integers(0, len(samples), pieces),
        )
        partials = [stream.feed(part) for part in np.split(samples, [0, 1, *sorted(cuts)])]
        result = stream.finish()
        assert (result.text, result.words) == (whole.text, whole.words) and stream.finish() is result
        assert result.score == pytest.approx(whole.score, abs=1e-2) and jiwer.wer(whole.text, partials[-1]) < 0.1
    with pytest.raises(UserError, match="is finished"):
        stream.feed(samples)


@pytest.mark.parametrize("length", [200, 2040, 2041, 3000, 3001, 9000])
def test_a_stream_hears_what_training_does(learned, length):
    folder, samples = learned("ctc-crf").folder, song(4)[1][:length]
    (expected,) = AsrDecoder(AsrModel.read(ModelDir.open(folder)), RecognitionOptions()).decode(
        [filterbank(samples, 8000, 24)], lambda: None
    )
    (stream := load(folder).stream()).feed(samples)
    result = stream.finish()
    assert result.text == expected.text and result.score == pytest.approx(-expected.score, abs=1e-3)


def test_a_word_comes_within_the_stated_latency(learned):
    stream, samples = load(learned("ctc-crf").folder).stream(beam_size=1, label_lm_weight=0), song(12)[1]
    counts = [len(stream.feed(part).split()) for part in np.split(samples, range(40, len(samples), 40))]
    words = stream.finish().words[: counts[-1]]
    waits = [(counts.index(number) + 1) * 40 / 8000 - word.end for number, word in enumerate(words, 1)]
    assert len(waits) > 9 and stream.latency == pytest.approx(0.375) and max(waits) <= stream.latency + 1e-6


def test_raw_samples_on_standard_input_show_on_a_terminal_before_they_end(learned, tmp_path, command):
    folder, raw = learned("ctc-crf").folder, (song(6, 16000)[1] * 32767).astype("<i2")
    soundfile.write(tmp_path / "a.wav", raw, 16000)
    (expected,) = command(f"transcribe -m {folder} {tmp_path}/a.wav").lines
    assert command(f"transcribe -m {folder} {tmp_path}/a.wav --streaming").lines == [expected]
    words, (screen, terminal) = f"-m {folder} --streaming --sample-rate 16000 --output-type json".split(), pty.openpty()
    line = [sys.executable, "-m", "sockeye_like.transcribe", *words]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=terminal, bufsize=0) as child:
        os.close(terminal)
        child.stdin.write(raw.tobytes()[:40001])
        shown = itertools.accumulate(iter(lambda: os.read(screen, 999), b""))
        assert any(b"\x1b[K" + expected.split()[0].encode() in so_far for so_far in shown)
        output, _ = child.communicate(raw.tobytes()[40001:])
    os.close(screen)
    assert child.returncode == 0 and json.loads(output)["text"] == expected


def test_subtitles_of_standard_input_go_into_a_folder(learned, tmp_path, command, monkeypatch):
    (tmp_path / "raw").write_bytes((song(3, 8000)[1] * 32767).astype("<i2").tobytes())
    with (tmp_path / "raw").open() as raw:
        monkeypatch.setattr(sys, "stdin", raw)
        result = command(f"transcribe -m {learned('ctc-crf').folder} --streaming --output-type srt -o {tmp_path}")
    assert result.status == 0 and "-->" in (tmp_path / "stdin.srt").read_text()


def test_a_whole_utterance_model_cannot_stream(learned, command):
    assert "--chunk-frames" in refusal(command(f"transcribe -m {learned('ctc').folder} --streaming"))
    with pytest.raises(UserError, match="--chunk-frames"):
        load(learned("ctc").folder).stream()
