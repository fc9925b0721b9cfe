import pytest

from sockeye_like import load
from sockeye_like.config.argument_files import presets
from sockeye_like.demos.speech import write_recordings
from test.helpers import ROOT


def named(task):
    return [name for name in presets() if name.startswith(task)]


def test_each_argument_file_is_a_preset():
    assert [path.resolve() for path in presets().values()] == sorted((ROOT / "arguments").rglob("*.yaml"))


def test_a_file_goes_before_a_preset_and_a_wrong_name_lists_them(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "lm/small, speech/attention" in command("train --config translation/tiny").err
    (tmp_path / "lm").mkdir()
    (tmp_path / "lm" / "small.yaml").write_text("mine: 1")
    assert "'mine'" in command("train --config lm/small.yaml").err


@pytest.mark.parametrize("preset", [name for name in named("speech") if name != "speech/finetune"])
def test_a_speech_preset_needs_only_data_and_output(command, tmp_path, preset):
    write_recordings(manifest := tmp_path / "sung.tsv", 8, seed=0)
    dry = command(
        f"train --config {preset} --manifest {manifest} --validation-manifest {manifest} -o {tmp_path}/m --dry-run"
    )
    assert "dry run passed" in dry.lines[-1] and "no effect" not in dry.err and "never by itself" not in dry.out


@pytest.mark.parametrize("preset", named("translation"))
def test_a_translation_preset_needs_only_data_and_output(command, run, preset):
    """The wide ones get one narrow layer, for the sake of memory and time."""
    shape = "" if "small" in preset else "--num-layers 1 --transformer-model-size 64"
    line = f"train --config {preset} {' '.join(run.words()[:10])} {shape}"
    dry = command(f"{line} --dry-run")
    assert dry.status == 0 and "no effect" not in dry.err and "never by itself" not in dry.out, dry.err
    assert command(f"{line} --max-updates 2 --decode-and-evaluate 1").status == 0
    assert len(load(run.folder).translate(["a b"], beam_size=1)) == 1


def test_the_language_model_preset_needs_only_data_and_output(command, run):
    text = run.corpus / "train.trg"
    result = command(f"train --config lm/small -t {text} -vt {text} -o {run.folder}")
    assert result.status == 0 and "no effect" not in result.err and "--max-num-epochs" in run.log
