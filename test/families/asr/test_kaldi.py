import re

import kaldi_native_io
import numpy as np
import pytest
import soundfile

from sockeye_like import UserError, load
from sockeye_like.audio.features import filterbank
from sockeye_like.audio.kaldi_matrices import matrix_shape, read_matrix
from sockeye_like.data.audio.corpora import read_manifest
from sockeye_like.data.audio.manifest import Manifest
from sockeye_like.data.audio.options import RecordingOptions
from test.helpers.runs import assert_same_run
from test.helpers.speech import CHUNKS, assert_keeps, refusal

METHODS = kaldi_native_io.CompressionMethod


def write_features(folder, matrices, method=None):
    folder.mkdir(exist_ok=True)
    place, is_double = f"ark,scp:{folder}/feats.ark,{folder}/feats.scp", next(iter(matrices.values())).dtype == float
    plain = kaldi_native_io.DoubleMatrixWriter if is_double else kaldi_native_io.FloatMatrixWriter
    with (plain if method is None else kaldi_native_io.CompressedMatrixWriter)(place) as writer:
        for key, matrix in matrices.items():
            writer.write(key, matrix, *[method] * (method is not None))


def recordings(path):
    return read_manifest(str(path), "utf-8", needs_text=False)


def as_kaldi_folder(manifest):
    """All its recordings as segments of one file."""
    folder, rows = manifest.with_suffix(".data"), [line.split("\t") for line in manifest.read_text().splitlines()[1:]]
    folder.mkdir()
    parts = [soundfile.read(manifest.parent / name, dtype="float32")[0] for name, _ in rows]
    soundfile.write(folder / "all of it.wav", np.concatenate(parts), 8000, "FLOAT")
    ends = np.cumsum([0, *map(len, parts)]) / 8000
    (folder / "wav.scp").write_bytes(b"\xef\xbb\xbfall\tall of it.wav \r\n\r\n")
    (folder / "segments").write_text(
        "".join(f"u{n} all {ends[n]} {[*ends[:-1], -1][n + 1]}\n" for n in range(len(rows)))
    )
    (folder / "text").write_text("".join(reversed([f"u{number} {text}\n" for number, (_, text) in enumerate(rows)])))
    write_features(folder, {f"u{n}": filterbank(part, 8000, 16).astype(np.float32) for n, part in enumerate(parts)})
    return folder


@pytest.mark.parametrize(
    ("dtype", "method"),
    [
        (np.float32, None),
        (float, None),
        *((np.float32, method) for method in (METHODS.kSpeechFeature, METHODS.kTwoByteAuto, METHODS.kOneByteAuto)),
    ],
)
def test_matrices_are_what_kaldi_reads(tmp_path, dtype, method):
    random = np.random.default_rng(0)
    write_features(
        tmp_path, {f"u{rows}": random.normal(5, 9, (rows, 13)).astype(dtype) for rows in (2, 90, 33)}, method
    )
    with (tmp_path / "feats.scp").open("r+") as table:
        table.write(f"part {table.readlines()[1].split()[1]}[10:29,2:5]\n")
    with kaldi_native_io.SequentialFloatMatrixReader(f"scp:{tmp_path}/feats.scp") as reader:
        for ours, (key, theirs) in zip(recordings(tmp_path), reader, strict=True):
            assert (ours.id, matrix_shape(ours)) == (key, theirs.shape)
            np.testing.assert_allclose(read_matrix(ours), theirs, atol=1e-4)


@pytest.mark.parametrize("chunks", ["", CHUNKS])
def test_a_table_segments_and_stored_features_train_the_same_model(run, command, chunks):
    training, validation = (as_kaldi_folder(run.corpus / f"{part}.tsv") for part in ("train", "val"))
    audio, stored, flags = (
        run.beside("audio"),
        run.beside("stored"),
        f"{chunks} --max-updates 3 --decode-and-evaluate 2",
    )
    run.train(flags)
    audio.train(f"{flags} --manifest {training} --validation-manifest {validation}")
    stored.train(f"{flags} --manifest {training}/feats.scp --validation-manifest {validation}")
    assert_same_run(audio, run)
    assert_same_run(stored, run)
    expected = command(f"transcribe -m {run.folder} -i {run.corpus}/val.tsv").lines
    assert [load(trained.folder).transcribe(validation) for trained in (audio, stored)] == [expected] * 2
    assert "Kaldi" in refusal(command(f"transcribe -m {stored.folder} {run.corpus}/val/0.wav"))
    assert "wav.scp" in refusal(command(f"transcribe -m {audio.folder} -i {validation}/feats.scp"))
    assert_keeps(validation / "text", command, f"transcribe -m {audio.folder} -i {validation} -o")
    with pytest.raises(UserError, match=r"val\.tsv.*audio.*stored features"):
        run.beside("mixed").train(f"--manifest {training}/feats.scp")
    assert "--output-type" in refusal(command(f"transcribe -m {stored.folder} -i {validation} --output-type srt"))
    write_features(validation, {"u0": np.zeros((50, 9), np.float32)})
    assert re.search("line 1: .* 9 .* 16", refusal(command(f"transcribe -m {stored.folder} -i {validation}")))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"wav.scp": "a a.wav\nb touch ran | \n"}, "wav.scp, line 2: .*command"),
        ({"feats.scp": "a touch ran |"}, "shell command"),
        ({"wav.scp": "a a.wav\na b.wav"}, "line 2: a .*line 1"),
        ({"wav.scp": "b b.wav"}, "text, line 1: .*wav.scp has no a"),
        ({"wav.scp": "a"}, "wav.scp, line 1: .*file"),
        ({"wav.scp": "r a.wav", "segments": "a r 2 1"}, "segments, line 1: .* end"),
        ({"wav.scp": "r a.wav", "segments": "a s 1 2"}, r"segments, line 1: wav.scp.* s\b"),
        ({"feats.scp": "a x.ark:2", "x.ark": "a  [ 1 2 ]"}, "x.ark.*copy-feats"),
        ({"feats.scp": "a x.ark", "x.ark": "\0BFM \4\x7f\x7f\x7f\x7f\4\1\0\0\0"}, "x.ark.* 2139062143 x 1"),
        ({"feats.scp": "a x.ark", "x.ark": "\0BFM \4\2\0\0\0\4\0\0\0\0"}, "x.ark.*no values"),
        ({"feats.scp": "a x.ark[:,1:2]", "x.ark": "\0BFM \4\1\0\0\0\4\1\0\0\0...."}, "x.ark.*no values"),
        ({"wav.scp": "r", "segments": "a r 0 1"}, r"segments, line 1: wav.scp.* r\b"),
        ({"wav.scp": "a a.wav", "text": "a hello\rb there\nc\n"}, "text: .*CR"),
        ({}, "wav.scp or metadata.csv"),
    ],
)
def test_faults_are_named(tmp_path, monkeypatch, files, message):
    monkeypatch.chdir(tmp_path)
    for name, text in {"text": "a hello", **files}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        Manifest.read([str(tmp_path)], RecordingOptions())
    assert not (tmp_path / "ran").exists()
