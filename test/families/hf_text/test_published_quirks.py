"""What published models' files have that a plain model of their family lacks."""

import json
import shutil

import pytest
import sentencepiece
import torch
import transformers as t

from sockeye_like import load
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import is_near_miss
from sockeye_like.losses.cross_entropy import Smoothing, output_layer_loss
from sockeye_like.tokenizers.options import LanguageOptions
from sockeye_like.tokenizers.prompts import Prompt
from test.families.hf_text.test_families import BARE, LANGUAGES, SOURCES, read
from test.helpers import hf_text
from test.helpers.hf_text import CHAT, ENGLISH_TO_GERMAN, FAMILIES, Oracle
from test.helpers.training import resumed_at


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("engine", ["torch", "ctranslate2"])
def test_a_model_stops_at_every_end_that_it_declares(engine, published, tmp_path):
    folder = shutil.copytree(published("qwen3"), tmp_path / "base")
    ((free,),) = load(folder, **LANGUAGES).nbest(SOURCES[:1], 1, greedy=True, **BARE)
    third = read(folder).tokenizers.target.vocabulary.tokens.index(free.tokens[2])
    edit(folder / "generation_config.json", eos_token_id=[0, third])
    ((stopped,),) = load(folder, **LANGUAGES, engine=engine).nbest(SOURCES[:1], 1, greedy=True, **BARE)
    assert stopped.tokens == free.tokens[: free.tokens.index(free.tokens[2])]


def test_an_export_ends_with_the_token_that_the_model_writes(published, run, command, tmp_path):
    run.train(f"--finetune {published('qwen2')} {ENGLISH_TO_GERMAN} --max-updates 1")
    for model, end in ((published("qwen2"), "<|endoftext|>"), (run.folder, "<|im_end|>")):
        output = tmp_path / end.strip("<|>")
        assert "It ends with any of" in command(f"export -m {model} -o {output} {ENGLISH_TO_GERMAN}").err
        assert json.loads((output / "config.json").read_text())["eos_token"] == end


_CHANNELS = CHAT.replace("{{ turn.content }}", "{{ '<|final|>' * (turn.role == 'assistant') }}{{ turn.content }}")
_PARTS = CHAT.replace("{{ turn.content }}", "{% for part in turn.content %}{{ part.text }}{% endfor %}")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (CHAT.replace("assistant\n", "assistant\n<think>\n"), "assistant\n<think>\n\n</think>\n\n"),
        (_CHANNELS, "assistant\n<|final|>"),
        (_PARTS, "user\n{source}<|im_end|>\n<|im_start|>assistant\n"),
        ("{{ raise_exception('An image is needed') }}", None),
    ],
)
def test_a_chat_template_leads_straight_to_the_answer(template, expected, published):
    tokenizer, options = t.AutoTokenizer.from_pretrained(published("qwen2")), LanguageOptions(prompt="{source}")
    tokenizer.chat_template = template
    if expected:
        assert Prompt.choose(options, tokenizer, None).template.endswith(expected)
    else:
        with pytest.raises(UserError, match="qwen2 takes no plain text .An image is needed.*--chat-template false"):
            Prompt.choose(options, tokenizer, None)


def test_two_matrices_that_are_said_to_be_tied_stay_apart_on_a_resume(published, run, tmp_path):
    edit(shutil.copytree(published("llama"), tmp_path / "parent") / "config.json", tie_word_embeddings=True)
    flags, whole = f"--finetune {tmp_path}/parent {ENGLISH_TO_GERMAN} --checkpoint-interval 1", run.beside("whole")
    whole.train(f"{flags.replace(f'{tmp_path}/parent', str(published('llama')))} --max-updates 2")
    for updates in (1, 2):
        run.train(f"{flags} --max-updates {updates}")
    assert resumed_at(run)[-1] == 1 and run.column("perplexity-val") == whole.column("perplexity-val")
    assert "Both matrices are used" in run.log


@pytest.mark.parametrize("is_old_layout", [False, True])
def test_the_text_part_of_a_checkpoint_that_also_sees(is_old_layout, published, command, tmp_path):
    folder, text = (
        shutil.copytree(published("gemma3"), tmp_path / "both"),
        t.AutoConfig.from_pretrained(published("gemma3")),
    )
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = t.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 16, "patch_size": 8}, mm_tokens_per_image=4
    )
    t.Gemma3ForConditionalGeneration(config).save_pretrained(folder, save_original_format=is_old_layout)
    shutil.copy(published("gemma3") / "generation_config.json", folder)
    loss, count = Oracle(folder, FAMILIES["gemma3"]).loss("the dog.", "der Hund.")
    assert command(f"export -m {folder} -o {tmp_path}/text --format transformers {ENGLISH_TO_GERMAN}").status == 0
    assert Oracle(tmp_path / "text", FAMILIES["gemma3"]).loss("the dog.", "der Hund.")[0] == pytest.approx(loss)
    for model in (folder, tmp_path / "text"):
        assert load(model, **LANGUAGES).score(["the dog."], ["der Hund."]) == pytest.approx([loss / count], abs=1e-4)


def test_a_quotation_is_no_language_for_marian(published):
    splitter = read(published("marian")).tokenizers.source.splitter
    assert {"▁dog", "▁cat"} <= set(splitter.split(">>the dog runs<< the cat sleeps."))


def test_nllb_without_its_tokenizer_json_is_refused(published, tmp_path):
    folder = shutil.copytree(published("nllb"), tmp_path / "slow")
    (folder / "tokenizer.json").unlink()
    lines, prefix = (line for pair in hf_text.pairs(60) for line in pair), str(folder / "sentencepiece.bpe")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=prefix, vocab_size=60, model_type="bpe", minloglevel=2
    )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "NllbTokenizer", "extra_special_tokens": []}')
    with pytest.raises(UserError, match="tokenizer.json"):
        load(folder, **LANGUAGES)


def test_a_near_miss_of_a_language_is_told(published, caplog):
    told = [("de-CH", "deu_Latn"), ("ps", "pbt_Arab"), ("pt-PT", "pob")]
    assert all(is_near_miss(*pair) for pair in told)
    assert not any(is_near_miss(*pair) for pair in [("de", "de_DE"), ("zh-TW", "zho_Hant"), ("pt-BR", "pob")])
    load(published("nllb"), source_lang="en", target_lang="ps")
    assert "--target-lang ps" in caplog.text and "pbt_Arab" in caplog.text


def test_the_gradients_through_capped_logits_are_transformers_own(published):
    oracle, model = Oracle(published("gemma2"), FAMILIES["gemma2"]), read(published("gemma2")).model
    ids = torch.randint(8, 60, (3, 60), generator=torch.Generator().manual_seed(0))
    oracle.network(ids, labels=ids).loss.backward()
    hidden, labels = model(ids[:, :0, None], ids[:, :-1, None])[0].flatten(0, 1), ids[:, 1:].flatten()
    (output_layer_loss(hidden, model.output, labels, Smoothing()).total / len(labels)).backward()
    torch.testing.assert_close(model.output.weight.grad, oracle.network.lm_head.weight.grad)
