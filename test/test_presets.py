import pytest

from sockeye_like import load
from test.processes import ROOT

PRESETS = sorted((ROOT / "arguments" / "translation").glob("*.yaml"))


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_translation_preset_needs_only_data_and_output(command, run, preset):
    """The wide ones run with one layer, for the sake of memory."""
    line = f"train --config {preset} {' '.join(run.words()[:10])}" + " --num-layers 1" * ("small" not in preset.stem)
    dry = command(f"{line} --dry-run")
    assert dry.status == 0 and "no effect" not in dry.err and "never by itself" not in dry.out, dry.err
    assert command(f"{line} --max-updates 2 --decode-and-evaluate 1").status == 0
    assert len(load(run.folder).translate(["a b"], beam_size=1)) == 1


def test_the_language_model_preset_needs_only_data_and_output(command, run):
    text = run.corpus / "train.trg"
    result = command(f"train --config lm/small -t {text} -vt {text} -o {run.folder}")
    assert result.status == 0 and "no effect" not in result.err and "--max-num-epochs" in run.log
