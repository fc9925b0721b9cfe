import numpy as np
import pytest
import soundfile
import torch

from sockeye_like import UserError
from sockeye_like.audio.features import filterbank
from sockeye_like.data.audio.conditions import DRAWS, Conditions, generated_noises, noises_in
from sockeye_like.data.audio.options import ConditionOptions
from sockeye_like.demos.speech import sing
from sockeye_like.families.asr.augmentation import FeatureConditions

RATE = 16000
SOUND = sing([3, 7, 1, 4, 4], np.random.default_rng(0), RATE).astype(np.float32)
NOISES = generated_noises(RATE)


@pytest.mark.parametrize(
    ("conditions", "share"),
    [
        (Conditions(gain=0.01), 0.01),
        (Conditions(noise_ratio=0.1), 0.15),
        (Conditions(noise_ratio=0.3, noise_place=0.3), 0.25),
        (Conditions(band=(300, 3400), stop_band_decibels=40), 0.15),
        (Conditions(microphone_decibels=(6, -6, 3, 0, -6, 6)), 0.25),
        (Conditions(echo_ratio=1, decay_seconds=0.5), 0.6),
    ],
)
def test_on_filterbanks_they_resemble_what_they_do_to_samples(conditions, share):
    changed = conditions.applied(SOUND, RATE, NOISES, np.random.RandomState(0))
    plain, expected = (torch.from_numpy(filterbank(sound, RATE, 40)).float() for sound in (SOUND, changed))
    padded = torch.nn.functional.pad(plain, (0, 0, 0, 50), value=20)[None]
    ours = FeatureConditions(ConditionOptions(), NOISES, RATE, 40).applied(
        padded, torch.tensor([len(plain)]), [conditions]
    )
    assert (ours[0, : len(plain)] - expected).abs().mean() < share * (plain - expected).abs().mean()


def test_noise_has_its_ratio_and_each_condition_its_share():
    noisy = Conditions(noise_ratio=0.1, noise_place=0.7).applied(SOUND, RATE, NOISES, None)
    assert np.square(noisy - SOUND).mean() / SOUND.var() == pytest.approx(0.1, rel=0.01)
    options = ConditionOptions(gain_perturbation=20, noise_share=0.5, noise_snr=(10, 20), telephone_share=0.2)
    drawn = [Conditions.draw(options, row) for row in np.random.default_rng(0).random((2000, DRAWS))]
    ratios, gains = (
        [conditions.noise_ratio for conditions in drawn if conditions.noise_ratio],
        [conditions.gain for conditions in drawn],
    )
    assert [min(ratios), max(ratios), min(gains), max(gains)] == pytest.approx([0.01, 0.1, 0.01, 100], rel=0.05)
    assert [len(ratios), sum(bool(conditions.stop_band_decibels) for conditions in drawn)] == pytest.approx(
        [1000, 400], rel=0.1
    )
    assert not any(conditions.echo_ratio for conditions in drawn)


def test_a_folder_of_noise_is_resampled_and_its_silence_left_out(tmp_path):
    soundfile.write(tmp_path / "quiet.wav", np.zeros(8000), 8000)
    with pytest.raises(UserError, match="--noise-folder"):
        noises_in(str(tmp_path), RATE)
    soundfile.write(tmp_path / "fan.flac", np.random.default_rng(0).normal(0, 0.1, 8000), 8000)
    assert list(map(len, noises_in(str(tmp_path), RATE))) == [RATE]


def test_the_generated_noises_are_the_same_each_time():
    """A resume depends on it."""
    np.testing.assert_array_equal(generated_noises(RATE), NOISES)
