import pytest

from sockeye_like import UserError
from sockeye_like.tokenizers.splitters import Subwords, join_marked_subwords

LINES = ["Zwei Männer spielen, draußen…", "Zwei Hunde spielen im Schnee.", "Ein Mann misst 3 m²，oder?"] * 5


@pytest.mark.parametrize("model_type", ["unigram", "bpe"])
def test_raw_text_comes_back_unchanged(model_type):
    subwords = Subwords.learn(LINES, model_type, 8000)
    for line in [*LINES, "unseen 語 </s>"]:
        assert subwords.join(subwords.split(line)) == line
    assert subwords.split(" Zwei\u00a0Ma\u0308nner\t") == subwords.split("Zwei Männer")
    assert subwords.split(" ") == [] and subwords.join([]) == ""
    assert subwords.model == Subwords.learn(LINES, model_type, 8000).model


def test_too_few_pieces_for_the_alphabet():
    with pytest.raises(UserError, match="--subword-vocab-size 10"):
        Subwords.learn(LINES, "unigram", 10)


@pytest.mark.parametrize("content", [b"", b"<unk>\t0\n"])
def test_a_file_that_is_no_model(tmp_path, content):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(UserError, match="/model .*SentencePiece"):
        Subwords.read(tmp_path / "model")


@pytest.mark.parametrize("line", ["ein bow@@ ling@@ ball", "ein  bowling@@ ball@@", "▁ein ▁bow ling ball"])
def test_joining_marked_subwords(line):
    assert join_marked_subwords(line) == "ein bowlingball"
