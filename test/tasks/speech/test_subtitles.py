import itertools
import random

import av
import pytest

from sockeye_like import Word
from sockeye_like.tasks.speech.subtitles import LINE_WIDTH, MOST_SECONDS, subtitle_lines


def spoken(texts, pauses=(), start=0.0):
    words = []
    for text, pause in zip(texts, itertools.chain(pauses, itertools.repeat(0.05)), strict=False):
        words.append(Word(text=text, start=round(start, 3), end=round(start + 0.3, 3)))
        start += 0.3 + pause
    return words


def played(path, words):
    """As FFmpeg reads them: the start, the end and the lines of each cue."""
    path.write_text("".join(f"{line}\n" for line in subtitle_lines(words, path.suffix[1:])))
    with av.open(str(path)) as file:
        cues = [packet for packet in file.demux() if packet.size]
        return [(one.pts / 1000, (one.pts + one.duration) / 1000, bytes(one).decode().split("\n")) for one in cues]


@pytest.mark.parametrize("kind", ["srt", "vtt"])
@pytest.mark.parametrize("seed", range(3))
def test_cues_hold_every_word_in_time_and_can_be_read(tmp_path, kind, seed):
    chance = random.Random(seed)
    texts = ["w" * chance.randint(1, 14) + chance.choice(["", "", "", "", ",", "."]) for _ in range(200)]
    words = spoken(texts, chance.choices([0, 0.1, 0.5, 3], [20, 9, 3, 1], k=200), start=3590)
    cues, left = played(tmp_path / f"a.{kind}", words), iter(words)
    for start, end, lines in cues:
        own = list(itertools.islice(left, len(" ".join(lines).split())))
        assert " ".join(lines) == " ".join(word.text for word in own)
        assert start == own[0].start and own[-1].end <= end <= start + MOST_SECONDS + 1e-6
        assert len(lines) <= 2 and max(map(len, lines)) <= LINE_WIDTH
        assert all(after.start - before.end < 1 for before, after in itertools.pairwise(own))
    assert not list(left) and all(before[1] <= after[0] for before, after in itertools.pairwise(cues))


def test_cues_end_with_sentences_and_a_short_one_stays_up(tmp_path):
    text = "We went down to the river early on that cold morning. Nobody else had come, so we had it all to ourselves."
    cues = played(tmp_path / "a.srt", [*spoken(text.split()), *spoken(["Yes."], start=20)])
    assert [" ".join(lines)[-8:] for *_, lines in cues] == ["morning.", "rselves.", "Yes."]
    assert cues[1][2][0] == "Nobody else had come," and cues[2][:2] == (20, 21)


def test_a_script_without_spaces_gets_none_and_half_as_many_characters(tmp_path):
    ((*_, lines),) = played(tmp_path / "a.vtt", spoken(["今天天气"] * 8))
    assert lines == ["今天天气" * 4] * 2


def test_text_stays_text():
    words = spoken(["<b>", "-->", "R&D"])
    assert list(subtitle_lines(words, "vtt"))[3] == "&lt;b&gt; --&gt; R&amp;D"
    line = list(subtitle_lines(words, "srt"))[2]
    assert "<b>" not in line and "-->" not in line and line.replace("\u2060", "") == "<b> --> R&D"
