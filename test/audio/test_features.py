import kaldi_native_fbank
import numpy as np
import pytest
import soundfile
import torch

from sockeye_like.audio.features import filterbank, pieces_of
from sockeye_like.audio.files import open_recording
from sockeye_like.audio.recording import Recording
from sockeye_like.audio.sound import resampled, sound_of
from sockeye_like.demos.speech import sing
from sockeye_like.families.asr.augmentation import at_pitches, at_tempos, masked
from sockeye_like.nn.front_end import FrontEnd


def tune(rate, digits=(3, 7, 1)):
    return sing(list(digits), np.random.default_rng(0), rate).astype(np.float32)


@pytest.mark.parametrize(("rate", "bins"), [(16000, 80), (8000, 23), (8000, 80), (22050, 40), (44100, 64)])
def test_filterbanks_are_kaldis(rate, bins):
    samples, options = np.concatenate((tune(rate), np.zeros(rate // 10, np.float32))), kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.samp_freq, options.mel_opts.num_bins = 0, rate, bins
    kaldi = kaldi_native_fbank.OnlineFbank(options)
    kaldi.accept_waveform(rate, (samples * 32768).tolist())
    expected = np.stack([kaldi.get_frame(index) for index in range(kaldi.num_frames_ready)])
    np.testing.assert_allclose(filterbank(samples, rate, bins), expected, atol=0.02)


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 44100), ("flac", 16000), ("ogg", 22050), ("mp3", 48000)])
def test_a_stereo_segment_in_each_format_is_the_same_sound(tmp_path, suffix, rate):
    samples = resampled(tune(8000), 8000, rate)
    soundfile.write(tmp_path / f"a.{suffix}", np.stack((1.5 * samples, 0.5 * samples), 1), rate)
    with open_recording(Recording(f"{tmp_path}/a.{suffix}", start=0.5, end=1.0)) as sound:
        read = resampled(np.concatenate(list(sound.blocks)), sound.rate, 8000)
    assert np.linalg.norm(read - tune(8000)[4000:8000]) < 0.1 * np.linalg.norm(read)


def test_pieces_are_cut_in_pauses_and_lose_nothing():
    loud = np.ones(8000, np.float32)
    samples = np.concatenate([part for seconds in (2, 1, 3) * 20 for part in (*[loud] * seconds, 0 * loud[:4000])])
    pieces = list(pieces_of(sound_of(samples, 8000), 5))
    assert np.array_equal(np.concatenate([piece for _, piece in pieces]), samples)
    assert all(len(piece) <= 40000 and not piece[-100:].any() for _, piece in pieces)
    assert pieces[-1][0] * 8000 == pytest.approx(len(samples) - len(pieces[-1][1]))


def test_deltas_are_the_derivatives_and_stacking_joins_neighbours():
    times = torch.arange(21.0)
    features, lengths = FrontEnd(1, "none", 2, 2).expanded(times.square().view(1, -1, 1), torch.tensor([21]))
    assert lengths.tolist() == [11] and features[0, -1, 3:].tolist() == [0, 0, 0]
    torch.testing.assert_close(features[0, 4], torch.tensor([64.0, 16, 2, 81, 18, 2]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("speed", [0.85, 1.15])
def test_speed_perturbation_resembles_playing_at_that_speed(speed):
    plain, played = (
        torch.from_numpy(filterbank(resampled(tune(16000), round(16000 * factor), 16000), 16000, 40)).float()
        for factor in (1, speed)
    )
    faster, (length,) = at_tempos(plain[None], torch.tensor([len(plain)]), torch.tensor([speed]))
    (ours,) = at_pitches(faster, torch.tensor([speed]), 16000)
    assert abs(length - len(played)) <= 1
    shared = min(len(plain), len(played)) - 1
    ours, plain = ((features[:shared, :30] - played[:shared, :30]).square().mean() for features in (ours, plain))
    assert ours < plain / 10


def test_masks_stay_within_each_rows_length_and_share():
    torch.manual_seed(0)
    lengths = torch.tensor([100, 20] * 200)
    hidden = masked(torch.ones(400, 100, 3), 1, lengths, torch.rand(400, 2), 0.25).sum(2) == 0
    assert [hidden[row::2].sum(1).max() for row in (0, 1)] == [25, 5] and not hidden[1::2, 20:].any()
