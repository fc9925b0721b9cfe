import itertools
import random
from types import SimpleNamespace

import av
import pytest

from sockeye_like import UserError, Word
from sockeye_like.audio.recording import Recording
from sockeye_like.cli.transcribe import writing_results
from sockeye_like.config.command import CommandSettings
from sockeye_like.families.speech.recognizer import SpeechTraits, timed_words
from sockeye_like.inference.speech.subtitles import LINE_WIDTH, MOST_SECONDS, cues_of, subtitle_lines
from sockeye_like.storage.outputs import OutputGuard


def spoken(texts, pauses=(), start=0.0):
    words = []
    for text, pause in zip(texts, itertools.chain(pauses, itertools.repeat(0.05)), strict=False):
        words.append(Word(text=text, start=round(start, 3), end=round(start + 0.3, 3)))
        start += 0.3 + pause
    return words


def played(path, words):
    """As FFmpeg reads them: the start, the end and the lines of each cue."""
    path.write_text("".join(f"{line}\n" for line in subtitle_lines(cues_of(words), path.suffix[1:])))
    with av.open(str(path)) as file:
        cues = [packet for packet in file.demux() if packet.size]
        return [
            (packet.pts / 1000, (packet.pts + packet.duration) / 1000, bytes(packet).decode().split("\n"))
            for packet in cues
        ]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize("seed", range(3))
def test_cues_hold_every_word_in_time_and_can_be_read(tmp_path, kind, seed):
    chance = random.Random(seed)
    texts = ["w" * chance.randint(1, 14) + chance.choice(["", "", "", "", ",", "."]) for _ in range(200)]
    words = spoken(texts, chance.choices([0, 0.1, 0.5, 3], [20, 9, 3, 1], k=200), start=3590)
    cues, left = played(tmp_path / f"a.{kind}", words), iter(words)
    for start, end, lines in cues:
        shown = list(itertools.islice(left, len(" ".join(lines).split())))
        assert " ".join(lines) == " ".join(word.text for word in shown)
        assert start == shown[0].start and shown[-1].end <= end <= start + MOST_SECONDS + 1e-6
        assert len(lines) <= 2 and max(map(len, lines)) <= LINE_WIDTH
        assert all(after.start - before.end < 1 for before, after in itertools.pairwise(shown))
    assert not list(left) and all(before[1] <= after[0] for before, after in itertools.pairwise(cues))


def test_cues_end_with_sentences_and_a_short_one_stays_up(tmp_path):
    text = "We went down to the river early on that cold morning. Nobody else had come, so we had it all to ourselves."
    cues = played(tmp_path / "a.srt", [*spoken(text.split()), *spoken(["Yes."], start=20)])
    assert [" ".join(lines)[-8:] for *_, lines in cues] == ["morning.", "rselves.", "Yes."]
    assert cues[1][2][0] == "Nobody else had come," and cues[2][:2] == (20, 21)


def test_a_script_without_spaces_gets_none_and_half_as_many_characters(tmp_path):
    ((*_, lines),) = played(tmp_path / "a.vtt", spoken(["今天天气"] * 8))
    assert lines == ["今天天气" * 4] * 2


def test_chinese_punctuation_gets_no_space_either(tmp_path):
    ((*_, lines),) = played(tmp_path / "a.vtt", spoken(["他", "说：", "「好！」", "就", "走"]))
    assert lines == ["他说：「好！」就走"]


def test_thai_keeps_the_spaces_between_its_phrases(tmp_path):
    ((*_, lines),) = played(tmp_path / "a.vtt", spoken(["สวัสดีครับ", "ยินดีต้อนรับ"]))
    assert lines == ["สวัสดีครับ ยินดีต้อนรับ"]


def test_text_stays_text():
    words = spoken(["<b>", "-->", "R&D"])
    assert list(subtitle_lines(cues_of(words), "vtt"))[3] == "&lt;b&gt; --&gt; R&amp;D"
    line = list(subtitle_lines(cues_of(words), "srt"))[2]
    assert "<b>" not in line and "-->" not in line and line.replace("\u2060", "") == "<b> --> R&D"


def test_a_chinese_sentence_is_timed_character_by_character():
    words = timed_words([("你好，世界", 0, 4), ("OK", 6, 7)], [(frame, frame) for frame in range(8)], [1] * 8, 1)
    assert [word.text for word in words] == ["你", "好，", "世", "界", "OK"]
    assert [(word.start, word.end) for word in words] == [(0, 1), (1, 3), (3, 4), (4, 5), (6, 8)]


TRAITS = SpeechTraits(16000, 0, 30, 0.02, has_times=True, ctc_units=None)


def unguarded():
    return OutputGuard(CommandSettings())


def test_the_sides_of_a_call_get_cues_of_their_own(tmp_path):
    sides = [Recording("call.wav", channel=number) for number in (0, 1)]
    with writing_results(str(tmp_path / "a.vtt"), "vtt", sides, TRAITS, unguarded()) as write:
        for side, words in zip(sides, (spoken("a b c".split()), spoken("x y".split(), start=0.1)), strict=True):
            write(side, SimpleNamespace(words=words, problem=None))
    assert (tmp_path / "a.vtt").read_text().splitlines()[3::3] == ["a b c", "x y"]


def test_a_place_that_cannot_be_written_is_refused_before_transcribing(tmp_path):
    with pytest.raises(UserError, match=r"--output.*a\.srt"):
        writing_results(str(tmp_path / "missing/a.srt"), "srt", [Recording("a.wav")], TRAITS, unguarded()).__enter__()
