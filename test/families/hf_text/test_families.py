"""For each family, our ids, loss and greedy output are transformers' own, and so are those of every way out."""

import math

import numpy as np
import pytest
import torch

import sockeye_like
from sockeye_like.data.corpus import ParallelCorpus, Sequences
from sockeye_like.families.hf.module import use_fast_attention
from sockeye_like.families.hf.quirks import QUIRKS
from sockeye_like.inference.text.loading import read_model
from sockeye_like.tokenizers.options import LanguageOptions
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FAMILIES, Oracle, pairs

LANGUAGES = {"source_lang": "en", "target_lang": "de"}
# With characters that the small vocabularies lack, and ends that merge with a prompt
PAIRS = [*pairs(4, 2), ("(the dog)?", '"der Hund," ж'), ("A дом.", "1 ein")]
SOURCES = [source for source, _ in PAIRS]
MOST = 6
#: The model alone, on the text as it is
BARE = {"max_output_length": MOST, "protect": False, "retry": False}

each_family = pytest.mark.parametrize("name", FAMILIES)


def batch_of(loaded):
    sides = zip(loaded.tokenizers, zip(*PAIRS, strict=True), strict=True)
    corpus = ParallelCorpus(*(Sequences.of([side.encode(line) for line in lines]) for side, lines in sides))
    return loaded.collator.batch(corpus, np.arange(len(PAIRS)))


def read(folder):
    return read_model(str(folder), LanguageOptions(source_lang=("en",), target_lang=("de",)), None)


def greedy_ids(model, folder, **more):
    vocabulary = read(folder).tokenizers.target.vocabulary
    found = model.nbest(SOURCES, 1, greedy=True, **BARE, **more)
    return [[vocabulary.tokens.index(token) for token in best.tokens] for (best,) in found]


def test_every_listed_architecture_is_tested():
    assert {name for name, quirks in QUIRKS.items() if quirks.is_tested} <= {
        family.config.model_type for family in FAMILIES.values()
    }


@each_family
def test_ids_are_transformers_own(name, published):
    oracle, batch = Oracle(published(name), FAMILIES[name]), batch_of(read(published(name)))
    examples = [oracle.example(*pair) for pair in PAIRS]
    assert batch.labels[0].tolist() == [label for _, labels in examples for label in labels if label >= 0]
    for row, (ids, _) in enumerate(examples):
        if oracle.has_encoder:
            assert [index for index in batch.source[row, :, 0].tolist() if index >= 0] == ids
        else:
            assert batch.target[row, : len(ids) - 1, 0].tolist() == ids[:-1]


@each_family
def test_greedy_output_is_transformers_own(name, published):
    oracle = Oracle(published(name), FAMILIES[name])
    expected = [oracle.greedy(source, MOST, **oracle.generation_settings()) for source in SOURCES]
    assert any(expected)
    assert greedy_ids(sockeye_like.load(published(name), **LANGUAGES), published(name), prevent_unk=False) == expected


@each_family
def test_beam_search_reports_the_cost_that_the_forward_pass_gives(name, published):
    """So the cache follows the hypotheses as they change places and end."""
    model = sockeye_like.load(published(name), **LANGUAGES)
    source, target = (translator := model._inference._translator).tokenizers
    # The forward pass knows of one end only.
    target.vocabulary.other_ends = ()
    found = model.nbest(SOURCES, 3, beam_size=4, **BARE)
    sources = [source.encode(line) for line, nbest in zip(SOURCES, found, strict=True) for _ in nbest]
    targets = [
        [[target.vocabulary.tokens.index(token) for token in result.tokens]] for nbest in found for result in nbest
    ]
    expected = [value for (value,) in translator.engine.log_probabilities(sources, targets)]
    assert [-result.score * (len(result.tokens) + 1) for nbest in found for result in nbest] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("name", ["marian", "t5", "mistral", "qwen3", "gpt2"])
def test_our_attention_gives_the_gradients_of_the_fused_kernel(name, published):
    gradients = []
    for is_ours in (False, True):
        loaded = read(published(name))
        if is_ours:
            use_fast_attention(loaded._network)
        model, batch = loaded.model, batch_of(loaded)
        for module in model.modules():
            if "Attention" in type(module).__name__ and hasattr(module, "is_causal"):
                module.training, module.dropout = True, 0.0
                vars(getattr(module, "attn_dropout", module))["p"] = 0.0
        model(batch.source, batch.target)[0].flatten(0, 1)[batch.places].sin().sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters() if parameter.grad is not None])
    assert not all(map(torch.equal, *gradients))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)


@pytest.mark.long
@each_family
def test_a_tuned_model_has_transformers_loss_and_leaves_whole(name, published, run, command, tmp_path):
    run.train(f"--finetune {published(name)} {ENGLISH_TO_GERMAN} --max-updates 3")
    export = tmp_path / "export"
    assert command(f"export -m {run.folder} -o {export} --format transformers").status == 0
    before, after = Oracle(published(name), FAMILIES[name]), Oracle(export, FAMILIES[name])
    perplexities = [oracle.perplexity(pairs(6, 1)) for oracle in (before, after)]
    assert run.column("perplexity-val") == pytest.approx(perplexities, rel=1e-4)
    assert perplexities[1] < perplexities[0]
    assert greedy_ids(sockeye_like.load(run.folder), run.folder) == [after.greedy(line, MOST) for line in SOURCES]

    if name == "mistral":
        # CTranslate2 cannot score past a sliding window, which in published models is longer than our lines.
        return
    assert command(f"export -m {run.folder} -o {tmp_path}/fast --dtype float32").status == 0
    ours, theirs = sockeye_like.load(run.folder), sockeye_like.load(tmp_path / "fast")
    targets = [target for _, target in PAIRS]
    scores, exact = ours.score(SOURCES, targets), theirs
    if "marian" in name:
        # Its export gives the probability of its padding to the other tokens. The engine does not.
        assert theirs.score(SOURCES, targets) == pytest.approx(scores, abs=0.05)
        exact = sockeye_like.load(run.folder, engine="ctranslate2")
    assert exact.score(SOURCES, targets) == pytest.approx(scores, abs=1e-3)
    for prefix in ("", "der Hund"):
        search = {"greedy": True, **BARE, "target_prefixes": [prefix] * len(SOURCES)}
        by_torch, converted = ([best for (best,) in model.nbest(SOURCES, 1, **search)] for model in (ours, theirs))
        assert [best.tokens for best in by_torch] == [best.tokens for best in converted]
        # CTranslate2's search gives the probability of the banned tokens to the others. After a prefix we score anew.
        close = 1e-3 if prefix and "marian" not in name else 0.06
        assert [best.score for best in by_torch] == pytest.approx([best.score for best in converted], rel=close)


@pytest.mark.long
@pytest.mark.parametrize("name", ["marian", "nllb", "mt5", "llama", "gpt2"])
def test_every_precision_learns_as_float32_does(name, published, run):
    start = f"--finetune {published(name)} {ENGLISH_TO_GERMAN} --max-updates 2 --lora-rank 2 --decode-and-evaluate 1"
    if name == "nllb":
        # The embeddings then train in float32.
        start += " --extend-vocab --pad-vocab-to-multiple-of 64"
    run.train(start)
    assert all(tensor.any() for key, tensor in run.weights().items() if "lora_B" in key)
    for number, more in enumerate(["--amp --amp-dtype bfloat16 --amp-level O2", "--lora-base-dtype bfloat16"]):
        other = run.beside(str(number))
        other.train(f"{start} {more}")
        assert other.column("perplexity-val") == pytest.approx(run.column("perplexity-val"), rel=0.05)
    assert {tensor.dtype for key, tensor in other.weights("params.base").items() if tensor.ndim == 2} == {
        torch.bfloat16
    }


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "qwen2", "gpt2"])
def test_a_language_model_has_transformers_loss_and_continues_text(name, published, run):
    words = run.words(f"--task lm --finetune {published(name)} --max-updates 3")
    del words[4:6], words[:2]
    sockeye_like.train.train(words)
    oracle = Oracle(published(name), FAMILIES[name])
    tokenizer, total, count = oracle.tokenizer, 0.0, 0
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    for _, line in pairs(6, 1):
        ids = torch.tensor([[start, *tokenizer(line, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]])
        total, count = total + oracle.network(ids, labels=ids).loss.item() * (ids.size(1) - 1), count + ids.size(1) - 1
    assert run.column("perplexity-val")[0] == pytest.approx(math.exp(total / count), rel=1e-4)
    for folder in (published(name), run.folder):
        ours, theirs = (
            sockeye_like.load(folder, engine=engine).translate(["der Hund", ""], greedy=True, max_output_length=4)
            for engine in ("torch", "ctranslate2")
        )
        assert ours == theirs and ours[0].startswith("der Hund") and len(ours[0]) > len("der Hund")
