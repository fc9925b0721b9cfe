import collections
import gzip
import io
import itertools
import json
import math
import random
import sys

import ctranslate2
import numpy as np
import pytest
import torch

from sockeye_like import UserError, load
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.data.text.word_alignment import WordAligner
from sockeye_like.families.text.collators import NativeCollator
from sockeye_like.families.transformer.family import Transformer
from sockeye_like.inference.text import shortlists
from sockeye_like.inference.text.shortlists import Lexicon
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.losses.bag_of_words import bag_of_words_loss
from sockeye_like.search.beam import Search, SearchRequest
from sockeye_like.tokenizers.splitters import Pretokenized
from sockeye_like.tokenizers.tokenizer import Tokenizers
from sockeye_like.tokenizers.vocabulary import RESERVED, Vocabulary
from test.helpers import FIXTURES
from test.helpers.runs import LEARNING, NO_DROPOUT, Run, assert_same_run
from test.helpers.tiny_models import BOS, EOS, PAD, SPECIAL, UNK, Adapter, next_token, tiny_model

LINES = ["a b c", "h g", "d d e f a"]
OUTPUTS = ["B C A", "G H", "D E F A D"]
SELECTING = FIXTURES / "sockeye_selecting_model"
SOCKEYES = json.loads((FIXTURES / "sockeye_selection.json").read_text())


def tokenizers_of(size):
    vocabulary = Vocabulary([*RESERVED, *map(str, range(4, size))])
    return Tokenizers.of(Pretokenized(), [[vocabulary], [vocabulary]])


@pytest.fixture
def create(command, trained, tmp_path):
    def run(flags, action="create", name="lexicon"):
        result = command(f"lexicon {action} -m {trained.folder} -o {tmp_path / name} {flags}")
        assert result.status == 0, result.err
        return tmp_path / name

    return run


@pytest.fixture
def crippled(create, text_file):
    """It lacks B."""
    return create(
        f"-i {text_file(''.join(f'{letter} {letter.upper()} -1.0{chr(10)}' for letter in 'acdefgh'), 'table')}"
    )


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize("prefix", [(), (11,)])
def test_a_search_equals_brute_force_over_each_sentences_own_tokens(is_adapted, prefix):
    model, table = tiny_model(weight_tying_type="none").eval(), np.zeros((12, 2), np.int32)
    model.output = Adapter(model.output) if is_adapted else model.output
    table[[4, 5, EOS]] = [[6, 7], [8, 0], [9, 0]]
    engine = TorchEngine([model], NativeCollator(SPECIAL, SPECIAL), lexicons={"one": Lexicon(table, tokenizers_of(12))})
    requests = [SearchRequest(2, limit, prefix, lexicon="one") for limit in (3, 4)]
    found = engine.search([[[4]], [[5]]], requests, Search(BOS, EOS, [PAD, BOS], 200, nbest=200), lambda: None)
    for source, listed, request, hypotheses in zip((4, 5), ([6, 7, 9], [8, 9]), requests, found, strict=True):
        words, expected = [UNK, *listed, *prefix], {}
        for tail in (
            ids for size in range(request.limit - len(prefix)) for ids in itertools.product(words, repeat=size)
        ):
            tokens = [*prefix, *tail]
            steps = [next_token(model, [source], tokens[:end]) for end in range(len(tokens) + 1)]
            shares = [
                step[token] / step[[PAD, BOS, EOS, *words]].sum()
                for step, token in zip(steps, [*tokens, EOS], strict=True)
            ]
            expected[tuple(tokens)] = sum(map(math.log, shares))
        scores = {tuple(hypothesis.line[0]): hypothesis.log_probabilities[0] for hypothesis in hypotheses}
        assert scores == pytest.approx(expected, abs=1e-4)


def test_the_aligner_equals_a_plain_one():
    generator = random.Random(0)
    pairs = [[generator.choices(range(4, 9), k=generator.randint(1, 4)) for _ in range(2)] for _ in range(30)]
    table = collections.defaultdict(lambda: 1.0)
    for _ in range(5):
        counts = collections.Counter()
        for source, target in pairs:
            for place, token in enumerate(target):
                near = [
                    math.exp(-4 * abs((place + 0.5) / len(target) - (other + 0.5) / len(source)))
                    for other in range(len(source))
                ]
                priors = [*zip(source, (0.92 * nearness / sum(near) for nearness in near), strict=True), (EOS, 0.08)]
                for word, prior in priors:
                    counts[word, token] += (
                        prior * table[word, token] / sum(share * table[rival, token] for rival, share in priors)
                    )
        table = {
            key: count / sum(mass for other, mass in counts.items() if other[0] == key[0])
            for key, count in counts.items()
        }
    corpus = ParallelCorpus(*(Sequences.of([[pair[side]] for pair in pairs]) for side in (0, 1)))
    words, tokens, probabilities = WordAligner.learn(shortlists._sample([corpus], 9, 9)[0], EOS, 9).entries()
    assert dict(zip(zip(words, tokens, strict=True), probabilities, strict=True)) == pytest.approx(table)


def test_a_no_break_space_is_part_of_a_token_of_fast_align(text_file):
    path = text_file("4\t5\u00a0000\t-0.1\n4\t6\t-2\n4 5 -1\n")
    assert Lexicon.of_aligner_table(str(path), "utf-8", tokenizers_of(8), 2).table[4].tolist() == [5, 6]


def test_a_large_corpus_is_sampled_without_losing_a_rare_token(monkeypatch):
    monkeypatch.setattr(shortlists, "_ENOUGH_LINKS", 50)
    corpus = ParallelCorpus(*(Sequences.of([[[common]]] * 500 + [[[rare]]]) for common, rare in ((4, 5), (6, 7))))
    assert sum(len(sources) for sources, _ in shortlists._sample([corpus], 8, 8)[0]) == 51
    table = shortlists.learn_lexicon([corpus], tokenizers_of(8), 3).table
    # Each token may be copied, and the commonest go with the end symbol.
    assert table[[4, 5]].tolist() == [[4, 6, 0], [5, 7, 0]] and table[EOS].tolist() == [6, 7, 0]


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_a_learned_lexicon_keeps_the_translations_and_a_poor_one_does_not(create, crippled, trained, engine):
    learned = create(f"-s {trained.corpus}/train.src -t {trained.corpus}/train.trg", name="learned")
    source, target = (side.vocabulary for side in Transformer.read(trained.folder).tokenizers)
    assert target.decode(np.load(learned)[source.encode("abcdefgh"), 1]) == list("ABCDEFGH")
    model = load(trained.folder, engine=engine, restrict_lexicon=learned, restrict_lexicon_topk=2)
    assert model.translate(LINES) == OUTPUTS
    model = load(trained.folder, engine=engine, restrict_lexicon=crippled)
    first, *others = model.translate(LINES)
    assert "B" not in first and others == OUTPUTS[1:]
    assert model.translate(LINES[:1], target_prefixes=["B"]) == OUTPUTS[:1]


def test_any_corpus_format_gives_the_same_lexicon(create, trained, text_file):
    sides = [(trained.corpus / name).read_text().splitlines() for name in ("val.src", "val.trg")]
    sheet = text_file(
        "\ufeff" + "".join(f"{source}\t{other}\r\n" for source, other in zip(*sides, strict=True)), "pairs.tsv"
    )
    plain = create(f"-s {trained.corpus}/val.src -t {trained.corpus}/val.trg", name="plain")
    assert create(f"--corpus {sheet}").read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("loading", [{}, {"engine": "ctranslate2"}, {"dtype": "int8"}])
def test_a_blocklist(create, text_file, trained, loading):
    model = load(trained.folder, restrict_lexicon=create(f"-i {text_file('B </s> Z')}", "create-block"), **loading)
    first, *others = model.translate(LINES)
    assert "B" not in first and others == OUTPUTS[1:]


def test_a_required_phrase_may_leave_the_shortlist_and_a_blocklist_still_holds(create, crippled, text_file, trained):
    assert load(trained.folder, restrict_lexicon=crippled).translate(LINES[:1], constraints=[["B"]]) == OUTPUTS[:1]
    model = load(trained.folder, restrict_lexicon=create(f"-i {text_file('B')}", "create-block"))
    (output,) = model.translate(LINES[:1], constraints=[["H"]])
    assert "H" in output and "B" not in output


def test_each_json_line_names_its_lexicon(command, create, crippled, text_file, trained):
    without_c = create(f"-i {text_file('C')}", "create-block", "block")
    lines = [{"text": "a b c", "restrict_lexicon": name} for name in ("one", "two", None, "three")]
    line = f"translate -m {trained.folder} -i {text_file(chr(10).join(map(json.dumps, lines)))} --batch-size 4"
    line += f" --restrict-lexicon one:{crippled} two:{without_c}"
    assert "--json-input" in command(line).error
    result = command(f"{line} --json-input")
    restricted, two, free, unknown = result.out.splitlines()
    assert ("B" not in restricted, "C" not in two, free, unknown) == (True, True, "B C A", "")
    assert result.status == 2 and "'three'" in result.err


def test_an_export_has_the_shortlist(command, crippled, trained, tmp_path):
    assert command(f"export -m {trained.folder} -o {tmp_path}/out --restrict-lexicon {crippled}").status == 0
    translator = ctranslate2.Translator(str(tmp_path / "out"))
    free, bound = (translator.translate_batch([list("abc")], use_vmap=on)[0].hypotheses[0] for on in (False, True))
    assert free == list("BCA") and "B" not in bound


def test_inspect(command, crippled, trained, text_file, monkeypatch):
    with text_file("a b\n\n").open() as typed:
        monkeypatch.setattr(sys, "stdin", typed)
        given, allowed, _ = command(f"lexicon inspect -m {trained.folder} -l {crippled}").lines
    assert given.startswith("Input:  n=2 a(") and allowed.startswith("Output: n=5 <pad>(0) <unk>(1) <s>(2) </s>(3) A(")


def test_what_is_no_lexicon_of_this_model_is_refused(command, crippled, text_file, trained):
    def saved(array):
        np.save(content := io.BytesIO(), array)
        return content.getvalue()

    for content, message in {
        b"a\tA\t-1\n": "no lexicon",
        b"": "no lexicon",
        crippled.read_bytes()[:200]: "damaged",
        saved(np.array([4])).replace(b"}", b"("): "damaged",
        saved(np.array([print], object)): "no lexicon",
        saved(np.zeros((24, 2))): "no lexicon",
        saved(np.zeros((25, 2), int)): "other vocabularies",
        saved(np.array([99])): "other vocabularies",
    }.items():
        with pytest.raises(UserError, match=message):
            load(trained.folder, restrict_lexicon=text_file(content))
    for flags, message in {
        f"create -i {text_file('a A -1' + chr(10) + 'b B', 'short')}": "short, line 2",
        f"create -i {text_file('x X -1', 'foreign')}": "/foreign",
        f"create-block -i {text_file('x', 'words')}": "/words",
        "create": "--input",
        f"inspect -l {crippled}": "--output",
    }.items():
        result = command(f"lexicon {flags} -m {trained.folder} -o {crippled}.new")
        assert message in result.error


def test_sockeyes_table_gives_its_lexicon_and_its_translations(command, text_file, tmp_path):
    table = text_file(gzip.compress(SOCKEYES["table"].replace("\n", "\r\n").encode("utf-8-sig")), "table.gz")
    assert command(f"lexicon create -m {SELECTING} -i {table} -k 3 -o {tmp_path}/lexicon").status == 0
    assert np.load(tmp_path / "lexicon").tolist() == SOCKEYES["lexicon"]
    model = load(SELECTING, restrict_lexicon=tmp_path / "lexicon", restrict_lexicon_topk=2)
    assert_as_sockeye(model, "--skip-nvs --restrict-lexicon-topk 2", skip_nvs=True)


def assert_as_sockeye(model, flags, **search):
    found = [best for (best,) in model.nbest(SOCKEYES["sources"], 1, beam_size=3, **search)]
    scores, texts = zip(*SOCKEYES["outputs"][flags], strict=True)
    assert tuple(hypothesis.text for hypothesis in found) == texts
    assert [hypothesis.score for hypothesis in found] == pytest.approx(scores, abs=2e-3)


def test_sockeyes_vocabulary_selection():
    assert_as_sockeye(load(SELECTING), "--skip-nvs", skip_nvs=True)
    assert_as_sockeye(load(SELECTING), "--nvs-thresh 0.9", nvs_thresh=0.9)
    assert_as_sockeye(load([SELECTING] * 2), "--nvs-thresh 0.9", nvs_thresh=0.9)


def test_the_bag_of_words_loss_is_sockeyes():
    logits, labels = torch.tensor(SOCKEYES["loss"]["logits"]), torch.tensor(SOCKEYES["loss"]["labels"])
    rows = torch.arange(len(labels)).repeat_interleave(labels.size(1))
    assert bag_of_words_loss(logits, rows, labels.flatten(), 10) == pytest.approx(SOCKEYES["loss"]["value"])


@pytest.mark.parametrize("kind", ["logit_max", "eos"])
def test_selection_added_to_a_model_learns_the_words_of_the_output(trained, tmp_path, kind):
    run = Run(trained.corpus, tmp_path / "model")
    flags = f"--finetune {trained.folder} --neural-vocab-selection {kind} --bow-task-pos-weight 1"
    run.train(f"{LEARNING} {flags} --max-updates 150")
    stored = Transformer.read(run.folder, len(run.rows()))
    source, target = (side.vocabulary for side in stored.tokenizers)
    padded = torch.tensor([[*source.encode("hg"), EOS, PAD], [*source.encode("abc"), EOS]])[..., None]
    both, alone = (stored.model.selection(*stored.model.encode(batch)) for batch in (padded, padded[:1, :3]))
    torch.testing.assert_close(both[:1], alone, atol=1e-4, rtol=0)
    assert [set(target.decode(logits.gt(0).nonzero()[:, 0])) for logits in both] == [{*"GH", "</s>"}, {*"ABC", "</s>"}]
    assert load(run.folder, checkpoint=len(run.rows())).translate(LINES) == OUTPUTS


def test_a_blocked_selection_loss_leaves_the_rest_alone_and_resumes_exactly(run):
    flags = f"{NO_DROPOUT} --neural-vocab-selection logit_max --optimizer sgd --checkpoint-interval 2 --r-drop 1"
    silent, free, resumed = map(run.beside, ("silent", "free", "resumed"))
    silent.train(f"{flags} --bow-task-weight 0 --max-updates 4")
    free.train(f"{flags} --max-updates 4")
    for training, updates in ((run, 4), (resumed, 2), (resumed, 4)):
        training.train(f"{flags} --neural-vocab-selection-block-loss --max-updates {updates}")
    assert_same_run(run, resumed)
    changed = [
        {name for name, tensor in training.weights().items() if not tensor.equal(silent.weights()[name])}
        for training in (run, free)
    ]
    assert changed[0] == {"selection.projection.weight", "selection.projection.bias"} < changed[1]
