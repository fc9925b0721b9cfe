"""``--engine ctranslate2`` on a model that was not exported."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sockeye_like import UserError, load
from sockeye_like.inference.text.conversion import cached_conversion
from test.helpers.processes import TIMEOUT


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "sockeye-like" / "ctranslate2"


class Copier:
    """Converts a file by copying it, and counts how often."""

    def __init__(self, source):
        self.source, self.count = source, 0
        source.write_text("one")

    def convert(self, folder):
        self.count += 1
        shutil.copyfile(self.source, folder / "model.bin")

    def load(self, **settings):
        with cached_conversion([self.source], settings, self.convert) as self.folder:
            return (self.folder / "model.bin").read_text(), self.count


def test_it_converts_again_only_after_a_change_or_damage(tmp_path, cache):
    model = Copier(tmp_path / "weights")
    assert [model.load(), model.load(), model.load(dtype="int8"), model.load()] == [("one", 1)] * 2 + [("one", 2)] * 2
    before = model.source.stat()
    model.source.write_text("two")
    os.utime(model.source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert model.load() == ("two", 3) and list(cache.glob("*/")) == [model.folder]
    (model.folder / "model.bin").write_text("twx")
    assert model.load() == ("two", 4)
    # As a conversion that was killed leaves it
    (model.folder / "checksums.sha256").unlink()
    (model.folder / "model.bin").write_text("t")
    assert model.load() == ("two", 5)


def test_it_deletes_only_its_own_outdated_entries(tmp_path, cache):
    current, gone, unused, killed, new = models = [Copier(tmp_path / name) for name in "abcde"]
    for model in models[:4]:
        model.load()
    gone.source.unlink()
    os.utime(unused.folder, (0, 0))
    (killed.folder / "checksums.sha256").unlink()
    copy = shutil.copytree(gone.folder, cache / "a user's copy")
    new.load()
    assert set(cache.glob("*/")) == {current.folder, new.folder, copy}


def test_workers_that_start_together_convert_once(tmp_path, monkeypatch):
    model, waiting = Copier(tmp_path / "weights"), threading.Event()
    monkeypatch.setattr(
        "sockeye_like.inference.text.conversion.logger.info",
        lambda message, *_: message.startswith("Waiting") and waiting.set(),
    )
    model.convert = lambda folder: waiting.wait(TIMEOUT) and Copier.convert(model, folder)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: model.load(), range(3))) == [("one", 1)] * 3


def test_a_full_disk_is_named_and_nothing_is_left(cache):
    def convert(folder):
        (folder / "model.bin").write_text("half")
        raise OSError(28, "No space left on device")

    with pytest.raises(UserError, match="No space left.*XDG_CACHE_HOME"), cached_conversion([], {}, convert):
        pass
    assert not list(cache.glob("*/"))


def test_without_a_place_for_the_cache_the_model_still_loads(tmp_path, caplog):
    (tmp_path / "cache").touch()
    model = Copier(tmp_path / "weights")
    assert model.load() == ("one", 1) and not model.folder.exists() and "XDG_CACHE_HOME" in caplog.text


def test_a_model_is_converted_once_and_in_its_own_type(trained, command, tmp_path, cache, monkeypatch):
    pytest.importorskip("ctranslate2")
    folder, lines = shutil.copytree(trained.folder, tmp_path / "model", symlinks=True), ["a b c", "d e"]
    expected = load(folder).translate(lines)

    def converted_bytes(**settings):
        assert load(folder, engine="ctranslate2", **settings).translate(lines) == expected
        return sorted(path.stat().st_size for path in cache.glob("*/model.bin"))

    (whole,) = converted_bytes()
    (folder / "output").touch()
    with monkeypatch.context() as patch:
        patch.delattr("sockeye_like.families.family.load_whole_weights")
        assert converted_bytes() == [whole]
    assert command(f"quantize -m {folder} --dtype float16").status == 0
    (half,) = converted_bytes()
    assert half == pytest.approx(whole / 2, rel=0.1) and converted_bytes(dtype="int8")[1] < whole


def test_a_published_model_in_bfloat16_stays_so(tmp_path, cache, monkeypatch):
    pytest.importorskip("ctranslate2")
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from test.helpers import hf_text

    folder = hf_text.build(hf_text.FAMILIES["t5"], tmp_path / "t5")

    def translate(engine):
        model = load(folder, engine=engine, source_lang="en", target_lang="de")
        return model.translate(["the dog runs"], max_output_length=5, greedy=True)

    translate("ctranslate2")
    (whole,) = (path.stat().st_size for path in cache.glob("*/model.bin"))
    transformers.AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    assert translate("ctranslate2") == (expected := translate("torch"))
    (half,) = (path.stat().st_size for path in cache.glob("*/model.bin"))
    monkeypatch.delattr("sockeye_like.families.hf_text.spec.HfTextSpec.load_network")
    assert half < 0.6 * whole and translate("ctranslate2") == expected
