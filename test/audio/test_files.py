import os
import signal
import socket
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soundfile

from sockeye_like.audio.files import measure, open_recording
from sockeye_like.audio.recording import Recording, Unreadable
from sockeye_like.audio.sound import sound_of, sound_of_standard_input
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from test.helpers.media import chirp, encode

RATE = 48000
SOUND = chirp(8, RATE)
VARIABLE = {"flags": "+qscale", "global_quality": "236"}


def read(path, **more):
    with open_recording(Recording(str(path), **more)) as sound:
        return sound.samples(), sound.warnings


def error(samples, expected):
    return np.linalg.norm(samples[: len(expected)] - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("name", "codec", "more"),
    [
        ("phone.m4a", "aac", {}),
        ("video.mp4", "aac", {"video": True}),
        ("browser.webm", "libopus", {"piped": True, "container": "webm"}),
        ("voice.ogg", "libopus", {}),
        ("a.mp3", "libmp3lame", {"options": VARIABLE}),
        ("piped.flac", "flac", {"piped": True, "container": "flac"}),
        ("piped.wav", "pcm_s16le", {"piped": True, "container": "wav"}),
        ("bytes.mkv", "pcm_u8", {}),
        ("wide.mov", "pcm_s24le", {}),
    ],
)
def test_every_sample_is_read_and_a_segment_lies_where_it_should(tmp_path, name, codec, more):
    path = encode(tmp_path / name, SOUND, RATE, codec, **more)
    samples, warnings = read(path)
    assert 0 <= len(samples) - len(SOUND) < 2048 and error(samples, SOUND) < 0.1 and not warnings
    segment, _ = read(path, start=5.0, end=6.5)
    # Matroska's clock counts milliseconds.
    shifts = range(-48, 49) if name.endswith(("webm", "mkv")) else [0]
    assert len(segment) == 1.5 * RATE
    assert min(error(segment, SOUND[5 * RATE + shift :][: len(segment)]) for shift in shifts) < 0.1
    assert measure(Recording(str(path)))[1] == RATE
    with pytest.raises(Unreadable, match=rf"{name}.* 8\.0.* 20"):
        read(path, start=20.0)


def test_a_variable_bitrate_mp3_without_a_header_is_read_to_its_end(tmp_path):
    loud = np.random.default_rng(0).normal(0, 0.2, RATE).astype(np.float32)
    sound = np.concatenate((loud, SOUND))
    samples, _ = read(encode(tmp_path / "a.mp3", sound, RATE, "libmp3lame", "mp3", piped=True, options=VARIABLE))
    # Without the header, the encoder's delay is unknown.
    assert len(samples) >= len(sound) and error(samples[RATE + 1105 :], SOUND) < 0.1


@pytest.mark.parametrize("stated", [0, 1000])
def test_a_wav_file_whose_recorder_never_wrote_the_length(tmp_path, stated):
    soundfile.write(path := tmp_path / "a.wav", SOUND, RATE, "PCM_16")
    expected, content = read(path)[0], bytearray(path.read_bytes())
    content[4:8], content[40:44] = (36 + stated).to_bytes(4, "little"), stated.to_bytes(4, "little")
    path.write_bytes(content)
    assert np.array_equal(read(path)[0], expected)


@pytest.mark.parametrize("tag", [b"LIST", b"id3 ", b"APETAGEX"])
def test_a_tag_past_the_end_of_a_wav_file_is_no_sound(tmp_path, tag):
    soundfile.write(path := tmp_path / "a.wav", SOUND[:RATE], RATE)
    path.write_bytes(path.read_bytes() + tag + b"x" * 5000)
    assert len(read(path)[0]) == RATE


@pytest.mark.parametrize(("name", "subtype"), [("a.wav", "PCM_24"), ("a.wav", "IMA_ADPCM"), ("a.flac", "PCM_16")])
def test_wav_and_flac_are_the_mean_of_what_libsndfile_reads(tmp_path, name, subtype):
    soundfile.write(path := tmp_path / name, np.stack((SOUND, SOUND[::-1]), 1), RATE, subtype)
    expected = soundfile.read(path, dtype="float32")[0]
    if name == "a.wav":
        path.write_bytes(path.read_bytes() + b"ID3" + bytes(5000))
    assert np.array_equal(read(path)[0], expected.mean(1))
    assert np.array_equal(read(path, channel=1, start=1.0, end=8.4)[0], expected[RATE:, 1])


def test_eight_channels(tmp_path):
    path = encode(tmp_path / "a.m4a", SOUND[:RATE, None] * np.linspace(0, 1, 8, dtype=np.float32), RATE, "aac")
    assert error(read(path, channel=1)[0], SOUND[:RATE] / 7) < 0.2
    with pytest.raises(Unreadable, match=r"a\.m4a.*channel 8"):
        read(path, channel=8)


def test_files_that_were_joined_may_change_their_rate_and_channels(tmp_path):
    first = encode(tmp_path / "1.aac", chirp(2, RATE), RATE, "aac", "adts")
    second = encode(tmp_path / "2.aac", np.stack([chirp(2, 24000)] * 2, 1), 24000, "aac", "adts")
    (tmp_path / "both.aac").write_bytes(first.read_bytes() + second.read_bytes())
    assert len(read(tmp_path / "both.aac")[0]) / RATE == pytest.approx(4.1, abs=0.1)


def test_sound_that_begins_after_the_picture_keeps_its_time(tmp_path):
    samples, _ = read(encode(tmp_path / "a.mkv", SOUND, RATE, "flac", video=True, begins=1.5))
    assert not samples[: RATE * 3 // 2].any() and error(samples[RATE * 3 // 2 :], SOUND) < 0.001


def test_a_long_gap_in_the_clock_is_told(tmp_path):
    samples, warnings = read(encode(tmp_path / "a.mkv", SOUND, RATE, "flac", video=True, begins=61))
    assert len(samples) == (61 + 8) * RATE and "gaps" in warnings[0]


def test_a_flac_file_without_a_length_can_be_held_out(tmp_path):
    for name in "ab":
        encode(tmp_path / f"{name}.flac", SOUND[:RATE], RATE, "flac", "flac", piped=True)
        (tmp_path / f"{name}.txt").write_text(name)
    assert [len(part.recordings) for part in Manifest.read([str(tmp_path)], RecordingOptions()).held_apart(1, 30)] == [
        1,
        1,
    ]


def test_a_pipe_may_hold_a_format_with_its_index_at_the_end(tmp_path):
    content = encode(tmp_path / "a.m4a", SOUND, RATE, "aac").read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert np.array_equal(read(pipe)[0], read(tmp_path / "a.m4a")[0])


def test_damage_is_told(tmp_path, text_file):
    content = bytearray(encode(tmp_path / "a.m4a", SOUND, RATE, "aac").read_bytes())
    content[20_000:24_000] = b"\x55" * 4000
    samples, warnings = read(text_file(bytes(content), "holed.m4a"))
    assert len(samples) > 7.9 * RATE and any("damaged" in warning for warning in warnings)
    for name, bad in (("cut.m4a", bytes(content[:9000])), ("text.wav", b"not audio"), ("empty.mp3", b"")):
        with pytest.raises(Unreadable, match=f"{name}.*damaged"):
            read(text_file(bad, name))
    soundfile.write(tmp_path / "slow.wav", SOUND, 1)
    with pytest.raises(Unreadable, match=r"slow\.wav.* 1 Hz"):
        read(tmp_path / "slow.wav")


def test_damage_is_skipped_whatever_the_decoder_calls_it(tmp_path, text_file):
    content = bytearray(encode(tmp_path / "a.ac3", SOUND, RATE, "ac3").read_bytes())
    content[40_000:42_000] = np.random.default_rng(0).bytes(2000)
    samples, warnings = read(text_file(bytes(content), "holed.ac3"))
    assert len(samples) > 7.7 * RATE and any("damaged" in warning for warning in warnings)


def test_samples_that_cannot_be_used_are_refused(tmp_path):
    with pytest.raises(Unreadable, match=r"a\.nut.*64-bit"):
        read(encode(tmp_path / "a.nut", SOUND, RATE, "pcm_s64le"))
    soundfile.write(tmp_path / "a.wav", SOUND * 1e30, RATE, "FLOAT")
    with pytest.raises(Unreadable, match=r"a\.wav.*large"):
        read(tmp_path / "a.wav")


def test_a_playlist_opens_no_other_file_and_no_address(tmp_path, text_file):
    encode(tmp_path / "other.aac", SOUND, RATE, "aac", "adts")
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:8,\n{}\n#EXT-X-ENDLIST\n"
        for name, content in (
            ("a.m3u8", playlist.format(f"http://127.0.0.1:{server.getsockname()[1]}/a.aac")),
            ("b.m3u8", playlist.format("other.aac")),
            ("c.ffconcat", "ffconcat version 1.0\nfile other.aac\n"),
        ):
            with pytest.raises(Unreadable):
                read(text_file(content, name))
        with pytest.raises(BlockingIOError):
            server.accept()


def test_memory_does_not_grow_with_a_compressed_file(tmp_path):
    peaks = []
    for seconds in (30, 120):
        path = encode(tmp_path / "a.mka", chirp(seconds, 8000), 8000, "flac")
        tracemalloc.start()
        with open_recording(Recording(str(path))) as sound:
            assert sum(map(len, sound.blocks)) == seconds * 8000
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


#: It comes and goes, as speech does.
BURSTS = SOUND * np.sin(np.arange(len(SOUND), dtype=np.float32) * 8 / RATE) ** 2
HISS = np.random.default_rng(0).standard_normal(len(SOUND)).astype(np.float32)
CLICKED = np.where(np.arange(len(SOUND)) == 1000, 3000, BURSTS).astype(np.float32)


@pytest.mark.parametrize(
    ("samples", "channel", "expected"),
    [
        (BURSTS * 2**15, None, BURSTS),
        (BURSTS / 2**15, None, BURSTS),
        (BURSTS * 2**31, None, 2 * BURSTS),
        (BURSTS * 2**7, None, 2 * BURSTS),
        (BURSTS / 2**31, None, 2 * BURSTS),
        (np.stack((BURSTS, -BURSTS), 1), None, BURSTS),
        (np.stack((BURSTS, -BURSTS), 1) * 2**15, None, BURSTS),
        (np.stack((BURSTS, -BURSTS), 1), 1, -BURSTS),
        # The first block alone would pass for sound of another scale.
        (np.concatenate((HISS.round() * 4, BURSTS * 2**15)), None, np.concatenate((HISS.round() / 2**13, BURSTS))),
    ],
)
def test_sound_is_heard_on_any_scale_and_with_an_inverted_channel(samples, channel, expected, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    sound = sound_of(samples, RATE, channel)
    for result, warnings in ((sound.samples(), sound.warnings), read(tmp_path / "a.wav", channel=channel)):
        np.testing.assert_allclose(result, expected, atol=1e-7)
        assert not warnings


@pytest.mark.parametrize(
    ("samples", "is_silent"),
    [
        (BURSTS / 100, False),
        (BURSTS * 10, False),
        (CLICKED, False),
        (np.concatenate((BURSTS / 2**15, BURSTS)), False),
        (np.stack((BURSTS, 0 * BURSTS), 1), False),
        (np.stack((BURSTS, HISS / 10), 1), False),
        (0 * BURSTS, True),
        (HISS / 10**5, True),
        ((BURSTS * 10).round() / 2**15, True),
    ],
)
def test_ordinary_sound_and_silence_keep_their_samples(samples, is_silent):
    sound = sound_of(samples, RATE)
    assert np.array_equal(sound.samples(), samples.reshape(len(samples), -1).mean(1))
    assert sound.warnings == ["is silent"] * is_silent


def test_a_browsers_recording_is_measured_though_it_states_no_length(tmp_path):
    path = encode(tmp_path / "a.webm", SOUND, RATE, "libopus", "webm", piped=True)
    assert measure(Recording(str(path)))[0] == pytest.approx(8, abs=0.05)


def test_a_segment_of_a_telephone_codec_that_cannot_seek(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", chirp(3, 8000), 8000, "GSM610")
    np.testing.assert_array_equal(read(path, start=1.0, end=2.0)[0], read(path)[0][8000:16000])


def with_tracks(path, sounds, languages):
    with av.open(str(path), "w") as output:
        streams = [output.add_stream("pcm_f32le", rate=RATE, layout="mono") for _ in sounds]
        for stream, language in zip(streams, languages, strict=True):
            stream.metadata["language"] = language
        for second in range(8):
            for stream, sound in zip(streams, sounds, strict=True):
                if len(part := sound[second * RATE :][:RATE]):
                    frame = av.AudioFrame.from_ndarray(part[None], format="flt", layout="mono")
                    frame.sample_rate, frame.pts = RATE, second * RATE
                    output.mux(stream.encode(frame))
    return path


def test_mono_tracks_of_one_language_are_channels(tmp_path):
    path = with_tracks(tmp_path / "a.mkv", [SOUND, BURSTS[: 6 * RATE]], ["eng", "eng"])
    (samples, warnings), second = read(path), np.pad(BURSTS[: 6 * RATE], (0, 2 * RATE))
    assert np.array_equal(samples, (SOUND + second) / 2) and not warnings
    assert np.array_equal(read(path, channel=1, start=5.0, end=7.0)[0], second[5 * RATE : 7 * RATE])


@pytest.mark.parametrize(("main", "expected", "which"), [(SOUND, SOUND, "main one"), (0 * SOUND, BURSTS, "any sound")])
def test_of_tracks_in_several_languages_the_first_with_sound_is_read(tmp_path, main, expected, which):
    samples, (warning,) = read(with_tracks(tmp_path / "a.mkv", [main, BURSTS], ["eng", "deu"]))
    assert np.array_equal(samples, expected) and " 2 " in warning and which in warning


def test_ctrl_c_ends_standard_input_even_while_its_reader_is_busy(monkeypatch):
    usual, (source, sink) = signal.signal(signal.SIGINT, signal.default_int_handler), os.pipe()
    with open(source) as stdin, open(sink, "wb", buffering=0) as microphone:
        monkeypatch.setattr("sys.stdin", stdin)
        microphone.write(b"\0\1" * 5)
        blocks = sound_of_standard_input(RATE).blocks
        assert len(next(blocks)) == 5
        signal.raise_signal(signal.SIGINT)
        assert list(blocks) == [] and signal.signal(signal.SIGINT, usual) is signal.default_int_handler


def test_a_tag_that_is_not_utf8(tmp_path):
    path = encode(tmp_path / "a.mka", SOUND, RATE, "libopus", "matroska")
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert len(read(path)[0]) >= len(SOUND)


def test_an_opus_file_is_measured_as_it_was_recorded(tmp_path):
    """FFmpeg would say 48 kHz and count the codec's delay, which would change the identity of stored runs' data."""
    soundfile.write(tmp_path / "a.opus", chirp(2, 8000), 8000, "OPUS", format="OGG")
    assert measure(Recording(f"{tmp_path}/a.opus")) == (2, 8000)
