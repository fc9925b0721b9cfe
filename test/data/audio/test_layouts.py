import gzip
import json

import pytest

from sockeye_like import UserError
from sockeye_like.data.audio.corpora import read_manifest


def cut(number, text, **changes):
    source = {"type": "file", "channels": [0], "source": f"a/{number}.flac"}
    part = {"id": str(number), "start": 0, "duration": 1, "channel": 0, "text": text}
    whole = {"id": "c", "start": 0, "duration": 1, "channel": 0, "recording": {"sources": [source]}, "type": "MonoCut"}
    return whole | {"supervisions": [part]} | changes


def lines(*entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


LAYOUTS = {
    "librispeech": {"a/x.trans.txt": "1 hé, you\r\n\r\n2 007\r\n", "README.TXT": "about"},
    "beside": {"a/1.txt": "\ufeffhé,\r\nyou\r\n", "a/2.flac.txt": "007", "a/._1.flac": "", ".cache/3.wav": ""},
    "timit": {"a/1.TXT": "0 46797 hé, you\n", "a/2.TXT": "007\n"},
    "subtitles as text": {"a/1.txt": "1\n00:00:00,500 --> 00:00:01,000\nhé, you\n", "a/2.txt": "007"},
    "audacity": {"a/1.txt": "0.500000\t1.000000\thé,\n1.000000\t2.000000\tyou\n", "a/2.txt": "0,100000\t0,900000\t007"},
    "metadata.csv": {"metadata.csv": 'file_name,transcription,age\na/1.flac,"hé, you",3\na/2.flac,007,4\n'},
    "metadata.jsonl": {
        "a/metadata.jsonl": lines({"file_name": "1.flac", "text": "hé, you"}, {"file_name": "2.flac", "text": "007"})
    },
    "cuts.jsonl.gz": {"cuts.jsonl.gz": gzip.compress(lines(cut(1, "hé,  you"), cut(2, "007")).encode())},
}


def read(folder, files, name="", **more):
    for path, content in ({"a/1.flac": "", "a/2.flac": ""} | files).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_manifest(str(folder / name), "utf-8", **{"needs_text": True} | more)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_recordings(tmp_path, layout):
    found = read(tmp_path, LAYOUTS[layout], layout if "cuts" in layout else "")
    assert [(recording.path, recording.text) for recording in found] == [
        (f"{tmp_path}/a/1.flac", "hé, you"),
        (f"{tmp_path}/a/2.flac", "007"),
    ]


@pytest.mark.parametrize("files", [{"a/x.trans.txt": "1 one"}, {"a/1.txt": "one"}])
def test_audio_without_a_transcript_is_listed_so_that_it_is_counted(tmp_path, files):
    assert [recording.text for recording in read(tmp_path, files)] == ["one", ""]


def test_supervisions_count_from_their_cut_and_find_their_channel(tmp_path):
    sources = [{"type": "file", "channels": channels, "source": f"a/{channels[0]}.flac"} for channels in ([1], [2, 3])]
    parts = [{"id": "u", "start": start, "duration": 2, "channel": start, "text": "a"} for start in (1, 3)]
    resampled = {"sources": sources, "transforms": [{"name": "Resample"}]}
    content = lines(cut(1, "", start=10, supervisions=parts, recording=resampled))
    assert [
        (recording.path[-6:], recording.start, recording.end, recording.channel)
        for recording in read(tmp_path, {"c.json": content}, "c.json")
    ] == [
        ("1.flac", 11, 13, None),
        ("2.flac", 13, 15, 1),
    ]


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("m.csv", {"m.csv": "audio,text,channel\na/1.flac,x,B\na/2.flac,y,\n"}),
        ("m.json", {"m.json": lines({"audio": "1", "text": "", "channel": [1]}, {"audio": "2", "text": ""})}),
        ("", {"wav.scp": "r a/1.flac", "segments": "u r 0 1 1\nv r 0 1", "text": "u x"}),
    ],
)
def test_a_rows_channel_wins_over_the_flag(tmp_path, name, files):
    assert [recording.channel for recording in read(tmp_path, files, name, channel=0)] == [1, 0]


@pytest.mark.parametrize(
    ("name", "files", "message"),
    [
        ("", {}, r"\.txt.*metadata\.csv"),
        ("", {"train/metadata.csv": "", "test/metadata.csv": ""}, r"test/metadata\.csv.*train/metadata\.csv"),
        ("", {"metadata.csv": "file_name,label\na,b"}, "'file_name', 'label'.* text"),
        ("m.csv", {"m.csv": "wav,words\na,b"}, "'wav', 'words'.* text"),
        ("c.json", {"c.json": lines({"tracks": [], "type": "MixedCut"})}, "line 1: .*save_audios"),
        ("c.json", {"c.json": lines(cut(1, "a"), cut(2, "a", start="x"))}, "line 2: .*lhotse"),
        ("c.json", {"c.json": lines(cut(1, "a", recording={"transforms": [{"name": "Speed"}]}))}, "perturbed"),
        ("c.json", {"c.json": lines(cut("\0", "a"))}, "line 1: .*source"),
        ("c.json", {"c.json": lines(cut(1, "a")) + "{"}, "line 2: .*JSON"),
        (
            "c.json",
            {"c.json": lines(cut(1, "a", recording={"sources": [{"type": "command", "channels": [0]}]}))},
            "line 1: .*command",
        ),
    ],
)
def test_errors_are_named(tmp_path, name, files, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, files, name)


def test_recordings_beside_a_folder_with_metadata_are_told(tmp_path, caplog):
    found = read(tmp_path, {"a/metadata.csv": "file_name,transcription\n1.flac,a\n", "b/3.wav": ""})
    assert len(found) == 1 and "b/3.wav" in caplog.text
