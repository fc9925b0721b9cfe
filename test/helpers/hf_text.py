"""Tiny transformers models of each family, with random weights and their real tokenizer classes."""

import io
import json
import math
import random
from dataclasses import dataclass, field

import sentencepiece
import tokenizers
import torch
import transformers as t

from test.helpers import runs

ENGLISH = "the a dog cat man woman runs sits sleeps on in street park red small".split()
GERMAN = "der ein Hund Katze Mann Frau läuft sitzt schläft auf im Straße Park rot klein".split()
_PROMPT_WORDS = 'translate Translate from English to German French: user assistant \n . , ? ( ) " 1 b q x z A'
CHAT = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
#: It has the start token, trims each message, renames the assistant, and refuses a system turn.
GEMMA_CHAT = (
    "{{ bos_token }}{% for turn in messages %}{% if turn.role == 'system' %}{{ raise_exception('No') }}{% endif %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else 'user' }}\n{{ turn.content | trim }}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def pairs(count, seed=0):
    chance = random.Random(seed)
    lines = [chance.choices(range(len(ENGLISH)), k=chance.randint(2, 5)) for _ in range(count)]
    return [tuple(" ".join(words[index] for index in line) + "." for words in (ENGLISH, GERMAN)) for line in lines]


def write_corpus(folder, count=24):
    for name, rows in (("train", pairs(count)), ("val", pairs(6, 1))):
        for ending, lines in zip(("src", "trg"), zip(*rows, strict=True), strict=True):
            (folder / f"{name}.{ending}").write_text("".join(f"{line}\n" for line in lines))
    return folder


def _text(side=None):
    return [line for pair in pairs(60) for line in (pair if side is None else [pair[side]])] + [_PROMPT_WORDS] * 9


def _sentencepiece(path, side=None):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_text(side)), model_writer=model, vocab_size=70, hard_vocab_limit=False,
        character_coverage=1.0, minloglevel=2, num_threads=1,
    )  # fmt: skip
    path.write_bytes(model.getvalue())
    processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return [(processor.id_to_piece(index), processor.get_score(index)) for index in range(3, len(processor))]


def bpe(special, on_bytes):
    learner, parts = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    learner.pre_tokenizer = parts.ByteLevel(add_prefix_space=False) if on_bytes else parts.Metaspace()
    alphabet = parts.ByteLevel.alphabet() if on_bytes else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=len(alphabet) + 90, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(_text(), trainer)
    model = json.loads(learner.to_str())["model"]
    return {"vocab": model["vocab"], "merges": list(map(tuple, model["merges"]))}


def numbered(path, tokens):
    path.write_text(json.dumps({token: index for index, token in enumerate(dict.fromkeys(tokens))}))
    return str(path)


_FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


def _marian(folder, codes=(), separate=False):
    source, target = ([piece for piece, _ in _sentencepiece(folder / f"{side}.spm", side)] for side in (0, 1))
    both = ["</s>", "<unk>", *codes, *source, *([] if separate else target), "<pad>"]
    more = {}
    if separate:
        # Both sides pad with the same id.
        tokens = ["</s>", "<unk>", *target, *(f"spare{number}" for number in range(len(both)))]
        tokens.insert(len(both) - 1, "<pad>")
        more = {"separate_vocabs": True, "target_vocab_file": numbered(folder / "target.json", tokens)}
    languages = {} if codes else {"source_lang": "en", "target_lang": "de"}
    vocabulary = numbered(folder / "v.json", both)
    return t.MarianTokenizer(str(folder / "0.spm"), str(folder / "1.spm"), vocabulary, **languages, **more)


def _m2m100(folder):
    pieces = [piece for piece, _ in _sentencepiece(folder / "s.model")]
    return t.M2M100Tokenizer(numbered(folder / "v.json", [*_FAIRSEQ, *pieces]), str(folder / "s.model"))


def _unigram(folder, first):
    return [*((token, 0.0) for token in first), *_sentencepiece(folder / "s.model")]


def _t5(folder):
    vocabulary = [*_unigram(folder, ["<pad>", "</s>", "<unk>"]), ("<extra_id_1>", 0.0), ("<extra_id_0>", 0.0)]
    return t.T5Tokenizer(vocab=vocabulary, extra_ids=2)


def _madlad(folder):
    """Its languages are ordinary pieces, and its decoder starts from the unknown token."""
    return t.T5Tokenizer(
        vocab=_unigram(folder, ["<unk>", "<s>", "</s>", "<2de>", "<2fr>"]), extra_ids=0, pad_token="<s>"
    )


def _gemma(_):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<start_of_turn>", "<end_of_turn>", "\n"]
    return t.GemmaTokenizer(
        **bpe(special, False), extra_special_tokens=special[5:7], add_bos_token=True, chat_template=GEMMA_CHAT
    )


def _qwen(_):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return t.Qwen2Tokenizer(**bpe(special, True), extra_special_tokens=special[1:], chat_template=CHAT)


def _gpt2(_):
    return t.GPT2Tokenizer(**bpe(["<|endoftext|>"], True))


_BART = {
    "d_model": 16, "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 2, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "max_position_embeddings": 128, "init_std": 0.3,
}  # fmt: skip
_T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
_T5_1_1 = _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
_LLAMA = {
    "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2,
    "max_position_embeddings": 192, "initializer_range": 0.3,
}  # fmt: skip
_GROUPED = _LLAMA | {"num_key_value_heads": 1, "head_dim": 8}
_GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 192, "initializer_range": 0.3}
_TURN_ENDS = ("<|im_end|>", "<end_of_turn>")
_PLAIN = "English: {}\nGerman:"
_CHAT = "<|im_start|>user\nTranslate from English to German:\n{}<|im_end|>\n<|im_start|>assistant\n"
_GEMMA_CHAT = "<start_of_turn>user\nTranslate from English to German:\n{}<end_of_turn>\n<start_of_turn>model\n"
_GEMMA = _GROUPED | {"query_pre_attn_scalar": 6, "sliding_window": 64}
_GEMMA_3 = _GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}


@dataclass(frozen=True)
class Family:
    tokenizer: object
    config: type
    settings: dict
    #: How a user of transformers asks it for German: the tokenizer's languages, and the text around a line
    codes: dict = field(default_factory=dict)
    prompt: str = "{}"


FAMILIES = {
    "marian": Family(_marian, t.MarianConfig, _BART | {"scale_embedding": True, "activation_function": "swish"}),
    "marian-multilingual": Family(
        lambda folder: _marian(folder, [">>fra<<", ">>deu<<"]), t.MarianConfig, _BART, prompt=">>deu<< {}"
    ),
    "marian-separate": Family(
        lambda folder: _marian(folder, separate=True),
        t.MarianConfig,
        _BART | {"share_encoder_decoder_embeddings": False},
    ),
    "m2m100": Family(_m2m100, t.M2M100Config, _BART, {"src_lang": "en", "tgt_lang": "de"}),
    "nllb": Family(
        lambda _: t.NllbTokenizer(**bpe(_FAIRSEQ, False)),
        t.M2M100Config,
        _BART | {"encoder_layerdrop": 0.3, "decoder_layerdrop": 0.3},
        {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"},
    ),
    "mbart": Family(
        lambda folder: t.MBartTokenizer(vocab=_unigram(folder, _FAIRSEQ)),
        t.MBartConfig,
        _BART,
        {"src_lang": "en_XX", "tgt_lang": "de_DE"},
    ),
    "mbart50": Family(
        lambda folder: t.MBart50Tokenizer(vocab=_unigram(folder, ["<unk>", "<s>", "</s>"])),
        t.MBartConfig,
        _BART | {"decoder_start_token_id": 2, "scale_embedding": True},
        {"src_lang": "en_XX", "tgt_lang": "de_DE"},
    ),
    "bart": Family(lambda _: t.BartTokenizer(**bpe([*_FAIRSEQ, "<mask>"], True)), t.BartConfig, _BART),
    "t5": Family(_t5, t.T5Config, _T5, prompt="translate English to German: {}"),
    "flan-t5": Family(_t5, t.T5Config, _T5_1_1, prompt="translate English to German: {}"),
    "mt5": Family(_t5, t.MT5Config, _T5_1_1, prompt="translate English to German: {}"),
    "llama": Family(
        lambda _: t.LlamaTokenizer(**bpe(["<unk>", "<s>", "</s>"], False), add_bos_token=True),
        t.LlamaConfig,
        _GROUPED,
        prompt=_PLAIN,
    ),
    "mistral": Family(_gpt2, t.MistralConfig, _GROUPED | {"sliding_window": 8}, prompt=_PLAIN),
    "qwen2": Family(_qwen, t.Qwen2Config, _GROUPED | {"tie_word_embeddings": True}, prompt=_CHAT),
    "qwen3": Family(_qwen, t.Qwen3Config, _GROUPED, prompt=_CHAT),
    "madlad": Family(_madlad, t.T5Config, _T5_1_1, prompt="<2de> {}"),
    "gemma2": Family(
        _gemma,
        t.Gemma2Config,
        _GEMMA | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
        prompt=_GEMMA_CHAT,
    ),
    "gemma3": Family(_gemma, t.Gemma3TextConfig, _GEMMA_3, prompt=_GEMMA_CHAT),
    "gpt2": Family(_gpt2, t.GPT2Config, _GPT2, prompt=_PLAIN),
    # Architectures that the product has no list entry for
    "pegasus": Family(_t5, t.PegasusConfig, _BART | {"decoder_start_token_id": 0}),
    "gpt-neox": Family(_gpt2, t.GPTNeoXConfig, _LLAMA, prompt=_PLAIN),
}
#: It changes the logits after its output layer.
SCALED = Family(_gpt2, t.CohereConfig, _LLAMA | {"logit_scale": 0.5})


def build(family, folder, seed=0):
    (folder / "parts").mkdir(parents=True)
    tokenizer = family.tokenizer(folder / "parts")
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")}
    rows = max((tokenizer.get_vocab() | getattr(tokenizer, "lang_token_to_id", {})).values()) + 1
    if family.config is t.MarianConfig:
        ids |= {"decoder_start_token_id": tokenizer.pad_token_id, "forced_eos_token_id": None}
        if tokenizer.separate_vocabs:
            ids["decoder_vocab_size"] = len(tokenizer.target_encoder)
    else:
        # Spare rows, as most published models have
        rows += 3
    config = family.config(vocab_size=rows, **ids, **family.settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = network_class(config).from_config(config)
        if hasattr(network, "final_logits_bias"):
            network.final_logits_bias.normal_(0, 0.3)
        if family.settings is _T5_1_1:
            # transformers ties every T5 that it builds, but the published ones have an output layer of their own.
            network.lm_head.weight = torch.nn.Parameter(0.3 * torch.randn_like(network.lm_head.weight))
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def network_class(config):
    return t.AutoModelForSeq2SeqLM if config.is_encoder_decoder else t.AutoModelForCausalLM


class Oracle:
    """A folder as a user of transformers runs it, one line at a time."""

    def __init__(self, folder, family):
        self.family = family
        self.tokenizer = t.AutoTokenizer.from_pretrained(folder, **family.codes)
        if family is FAMILIES["madlad"]:
            # transformers would take its end for the unknown token, so the published file is used as it is.
            content = json.loads(self.tokenizer.backend_tokenizer.to_str())
            content["model"]["unk_id"] = 0
            self.tokenizer.backend_tokenizer.model = tokenizers.Tokenizer.from_str(json.dumps(content)).model
        self.network = network_class(t.AutoConfig.from_pretrained(folder)).from_pretrained(folder).eval()
        self.has_encoder, self.is_chat = self.network.config.is_encoder_decoder, bool(self.tokenizer.chat_template)
        turn_ends = [index for token, index in self.tokenizer.get_added_vocab().items() if token in _TURN_ENDS]
        #: The end that it is trained to write, and all those that it stops at
        self.end = turn_ends[0] if self.is_chat else self.tokenizer.eos_token_id
        self.ends = list({self.end, self.tokenizer.eos_token_id})

    def example(self, source, target):
        """The input ids and the labels."""
        prompt = self.family.prompt.format(source)
        if self.has_encoder:
            encoded = self.tokenizer(prompt, text_target=target)
            return encoded["input_ids"], encoded["labels"]
        whole = [*self.tokenizer(prompt + ("" if self.is_chat else " ") + target)["input_ids"], self.end]
        given = len(self.tokenizer(prompt)["input_ids"])
        return whole, [-100] * given + whole[given:]

    @torch.no_grad()
    def loss(self, source, target):
        """Its sum, and the number of labels."""
        ids, labels = self.example(source, target)
        count = sum(label >= 0 for label in labels)
        return count * self.network(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item(), count

    def perplexity(self, pairs):
        losses, counts = zip(*(self.loss(*pair) for pair in pairs), strict=True)
        return math.exp(sum(losses) / sum(counts))

    def greedy(self, source, most, **settings):
        """Without `settings`, those of the folder hold."""
        ids = self.tokenizer(self.family.prompt.format(source), return_tensors="pt")
        first = settings.get("forced_bos_token_id", self.network.generation_config.forced_bos_token_id)
        forced, settings = first is not None, settings | {"forced_eos_token_id": None}
        # Not by suppress_tokens, which would overrule the forcing
        once = [_NotAgain([first])] if forced else []
        (output,) = self.network.generate(**ids, max_new_tokens=most + forced, logits_processor=once, **settings)
        written = output[1 + forced if self.has_encoder else ids["input_ids"].size(1) :].tolist()
        return written[:-1] if written[-1] in self.ends else written

    def generation_settings(self):
        """Those that make it write German text, and no other special token than the end."""
        tokenizer, rows = self.tokenizer, self.network.get_output_embeddings().out_features
        text = set(
            (tokenizer.target_encoder if self.family is FAMILIES["marian-separate"] else tokenizer.get_vocab()).values()
        )
        text -= {*tokenizer.all_special_ids, *getattr(tokenizer, "id_to_lang_token", ())}
        text -= set(tokenizer.convert_tokens_to_ids(getattr(tokenizer, "supported_language_codes", [])))
        text -= {index for token, index in tokenizer.get_vocab().items() if token.startswith("<2")}
        allowed = text | {*self.ends} | ({tokenizer.unk_token_id} if tokenizer.unk_token == "<unk>" else set())
        settings = {"eos_token_id": self.ends}
        if self.has_encoder:
            labels, bare = (
                tokenizer(text_target="der", add_special_tokens=special)["input_ids"] for special in (True, False)
            )
            if labels[0] != bare[0]:
                settings["forced_bos_token_id"] = labels[0]
                allowed.add(labels[0])
            if labels[-1] != self.end:
                settings["decoder_start_token_id"] = labels[-1]
        return settings | {"suppress_tokens": sorted(set(range(rows)) - allowed)}


class _NotAgain(t.LogitsProcessor):
    def __init__(self, forced):
        self._forced = forced

    def __call__(self, ids, scores):
        if ids.size(1) > 1:
            scores[:, self._forced] = -torch.inf
        return scores


FLAGS = (
    "--batch-type sentence --batch-size 8 --initial-learning-rate 0.01 --decode-and-evaluate 0 --checkpoint-interval 3"
)
ENGLISH_TO_GERMAN = "--source-lang en --target-lang de"


class FineTuningRun(runs.Run):
    usual_flags = FLAGS


def train_as_worker(run, flags):
    run.train(flags)
