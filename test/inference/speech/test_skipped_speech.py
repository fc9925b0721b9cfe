"""A second decoding of speech that got no words, and joining the texts of pieces."""

import dataclasses

import numpy as np
import pytest

from sockeye_like import Word, load
from sockeye_like.demos.speech import WORDS, sing
from sockeye_like.families.asr.recognizer import AsrDecoder
from sockeye_like.families.speech.recognizer import SpeechHypothesis
from sockeye_like.inference.speech.skipped_speech import joined_texts, with_skipped_speech

RATE = 8000
RANDOM = np.random.default_rng(0)


def spoken(numbers):
    """Each word takes a second, and is a pitch that tells its number."""
    times = np.arange(RATE * 4 // 10) / RATE
    tones = [np.pad(0.3 * np.sin(2 * np.pi * (200 + 10 * number) * times), RATE * 3 // 10) for number in numbers]
    return np.concatenate(tones).astype(np.float32)


class Listener:
    """A model that hears every word rightly, and then writes those that `keep` picks."""

    def __init__(self, keep=list, confidence=0.9, has_times=True):
        self.keep, self.confidence, self.has_times, self.calls = keep, confidence, has_times, 0

    def __call__(self, sounds):
        self.calls += len(sounds)
        return list(map(self.result, sounds))

    def result(self, sound):
        loud, words = np.flatnonzero(np.abs(sound) > 0.1), []
        for run in filter(len, np.split(loud, np.flatnonzero(np.diff(loud) > RATE // 10) + 1)):
            pitch = np.abs(np.fft.rfft(sound[run[0] : run[-1]], RATE)).argmax()
            text = f"w{round((pitch - 200) / 10)}"
            words.append(Word(text=text, start=run[0] / RATE, end=run[-1] / RATE, confidence=self.confidence))
        words = self.keep(words)
        score = len(words) * np.log(self.confidence)
        return SpeechHypothesis(" ".join(word.text for word in words), words if self.has_times else None, score)


def twice(first, second, sound):
    return with_skipped_speech([sound], first([sound]), RATE, second)[0]


@pytest.mark.parametrize(
    "keep",
    [
        lambda words: words[:4],
        lambda words: words[-4:],
        lambda words: words[:2] + words[2:][-2:],
        lambda words: words if len(words) < 10 else [],
        # Time warping has given the last word all that follows it.
        lambda words: [*words[:3], dataclasses.replace(words[3], end=words[-1].end)] if len(words) > 4 else words,
    ],
)
def test_skipped_words_come_back_in_their_places(keep):
    sound, model = spoken(range(12)), Listener(keep)
    found, whole = twice(model, model, sound), Listener().result(sound)
    assert found.text == whole.text == " ".join(word.text for word in found.words)
    assert [word.start for word in found.words] == pytest.approx([word.start for word in whole.words], abs=0.02)


def test_a_model_without_times_gets_the_halves_of_a_piece_with_too_few_words():
    model = Listener(lambda words: words if len(words) < 10 else words[:2], has_times=False)
    assert twice(model, model, spoken(range(12))).text == " ".join(f"w{number}" for number in range(12))


@pytest.mark.parametrize("has_times", [True, False])
@pytest.mark.parametrize("second", [{"confidence": 0.3}, {"keep": lambda words: words[:1]}], ids=["unsure", "few"])
def test_doubtful_words_are_not_taken(second, has_times):
    first, second = Listener(lambda words: words[:2], has_times=has_times), Listener(**second, has_times=has_times)
    assert twice(first, second, spoken(range(12))).text == "w0 w1" and second.calls <= 2


@pytest.mark.parametrize(
    "rest",
    [np.zeros(4 * RATE), RANDOM.normal(0, 0.02, 4 * RATE), RANDOM.normal(0, 0.02, 4 * RATE) * (spoken([0] * 4) != 0)],
    ids=["silence", "hiss", "bursts"],
)
def test_sound_without_a_voice_is_not_decoded_again(rest):
    sound, model = np.concatenate((spoken(range(3)), rest, spoken([3]))).astype(np.float32), Listener()
    assert twice(model, model, sound).text == "w0 w1 w2 w3" and model.calls == 1


@pytest.mark.parametrize("has_times", [True, False])
def test_a_voice_that_gets_no_words_at_all_is_named(has_times):
    deaf = Listener(lambda words: [], has_times=has_times)
    assert "no words" in twice(deaf, deaf, spoken(range(4))).warning
    assert twice(deaf, deaf, RANDOM.normal(0, 0.02, 4 * RATE).astype(np.float32)).warning is None


def test_the_cost_is_bounded():
    model = Listener(lambda words: words[::2])
    twice(model, model, spoken(range(30)))
    assert model.calls == 7


def test_transcribing_mends_a_model_that_ends_early(learned, monkeypatch):
    model, digits, whole = load(learned("ctc").folder), [3, 1, 4, 5], AsrDecoder.decode
    sound = np.concatenate([sing([digit], RANDOM, RATE) for digit in digits])

    def ending_early(self, inputs, at_each_step):
        monkeypatch.undo()
        (found,) = whole(self, inputs, at_each_step)
        return [dataclasses.replace(found, text=found.words[0].text, words=found.words[:1])]

    monkeypatch.setattr(AsrDecoder, "decode", ending_early)
    assert model.transcribe([sound], sample_rate=RATE, max_piece_seconds=9) == [" ".join(WORDS[d] for d in digits)]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Good morning.", "", "How are you?"], "Good morning. How are you?"),
        (["今天天气很好。", "", "我们去公园", "散步吧"], "今天天气很好。我们去公园散步吧"),
        (["彼は言った。", "「コーヒー", "が好き」"], "彼は言った。「コーヒーが好き」"),
        (["那是在", "2024年用的Apple", "Watch手表"], "那是在2024年用的Apple Watch手表"),
        (["วันนี้อากาศ", "ดีมาก"], "วันนี้อากาศดีมาก"),
        (["오늘 날씨가", "좋아요"], "오늘 날씨가 좋아요"),
        (["He wrote the word", "公园 on the wall."], "He wrote the word 公园 on the wall."),
        (["今天 天气 很 好", "我们 去 公园"], "今天 天气 很 好 我们 去 公园"),
        ([""], ""),
    ],
)
def test_pieces_are_joined_as_their_script_joins_them(texts, expected):
    assert joined_texts(texts) == expected


def test_the_pieces_of_a_long_chinese_recording_get_no_spaces(learned, monkeypatch):
    monkeypatch.setattr(AsrDecoder, "decode", lambda _, inputs, __: [SpeechHypothesis("你好", None, 0.0)] * len(inputs))
    (text,) = load(learned("ctc").folder).transcribe([np.zeros(3 * RATE)], sample_rate=RATE, max_piece_seconds=2)
    assert len(text) > 2 and not text.replace("你好", "")
