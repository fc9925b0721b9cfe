import json

import pytest

from sockeye_like.data.audio.prepared import SpeechCorpus, SpeechInfo
from sockeye_like.storage.migrations import migrate_speech_info, migrate_speech_inputs
from test.helpers import FIXTURES


def prepared_as(recipe):
    return {"prepared as": f"{recipe} with the units 1234"}


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_an_earlier_corpus_reads_as_the_same_one_prepared_now(stored, command, tmp_path):
    earlier = FIXTURES / stored / "prepared_speech"
    line = f"prepare_data --task speech --manifest {earlier.parent}/sung.tsv --num-mel-bins 8 -o {tmp_path}/data"
    assert command(line).status == 0
    then, now = SpeechCorpus.open(earlier).info, SpeechInfo.read(tmp_path / "data")
    assert (then.manifest, then.recipe, then.unit_files) == (now.manifest, now.recipe, now.unit_files)
    old, new = (json.loads((folder / "data.json").read_text()) for folder in (earlier, tmp_path / "data"))
    assert migrate_speech_info(new) == new
    assert migrate_speech_inputs(prepared_as(old["recipe"])) == prepared_as(new["recipe"])


def test_what_an_earlier_recipe_has_chosen_stays():
    whole = prepared_as({"units": "char", "channel": None, "samples": True, "channels": "ab"})
    assert migrate_speech_inputs(prepared_as({"units": "char", "samples": True, "channels": "ab"})) == whole
    assert migrate_speech_inputs(whole) == whole
    assert migrate_speech_inputs({"training text": "a"}) == {"training text": "a"}
