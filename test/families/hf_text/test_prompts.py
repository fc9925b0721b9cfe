"""Prompts with fields, and conversations. The oracle is transformers on the whole text."""

import json
import math
import shlex

import openpyxl
import pyarrow.parquet
import pytest
import torch

from sockeye_like import LinesFailed, load
from sockeye_like.core.errors import UserError
from sockeye_like.data.text.options import CorpusOptions
from sockeye_like.data.text.parallel_text import TextFiles
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.train import train
from test.families.hf_text.test_families import LANGUAGES
from test.helpers.hf_text import ENGLISH_TO_GERMAN, FAMILIES, FLAGS, Oracle, pairs
from test.helpers.runs import Run, assert_same_run

SYSTEM, PROMPT = "Be {style}, and keep {{x}}.", "Before: {previous}\\nTerms: {terms}\\nIn {target_lang}: {source}"
ROWS = [
    {"en": source, "de": target, "style": ["red", "", "{source} small"][number % 3], "document": number // 3}
    for number, (source, target) in enumerate(pairs(12))
]
CHATS = [
    [("system", "small"), ("user", "the dog\nruns"), ("assistant", "der Hund\nläuft")],
    [("user", "a cat"), ("assistant", "ein Katze"), ("user", "the park"), ("assistant", "der Park")],
]
QUICK = {"greedy": True, "max_output_length": 2, "retry": False}


def as_messages(turns):
    return [{"role": role, "content": content} for role, content in turns]


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def tune(folder, flags):
    train(shlex.split(f"{FLAGS} -o {folder} {flags}"))
    return Run(folder, folder)


def chat_of(row, previous="", terms=""):
    user = f"Before: {previous}\nTerms: {terms}\nIn German: {row['en']}"
    return [("system", f"Be {row['style']}, and keep {{x}}."), ("user", user)]


def ids_of(oracle, turns):
    return oracle.tokenizer.apply_chat_template(as_messages(turns), add_generation_prompt=True)["input_ids"]


@torch.no_grad()
def perplexity(oracle, examples):
    total = count = 0
    for turns, answer in examples:
        asked, labels = ids_of(oracle, turns), [*oracle.tokenizer(answer)["input_ids"], oracle.end]
        loss = oracle.network(torch.tensor([asked + labels]), labels=torch.tensor([[-100] * len(asked) + labels])).loss
        total, count = total + loss.item() * len(labels), count + len(labels)
    return math.exp(total / count)


@pytest.fixture
def oracle(published):
    return Oracle(published("qwen3"), FAMILIES["qwen3"])


@pytest.fixture
def searched(monkeypatch):
    """The ids that the model is given for each line that is searched."""
    seen, search = [], TorchEngine.search

    def recording(engine, sources, *more):
        frame = engine._collator.frames[0]
        seen.extend([*frame.before_source, *line[0], *frame.after_source, *frame.before_target] for line in sources)
        return search(engine, sources, *more)

    monkeypatch.setattr(TorchEngine, "search", recording)
    return seen


def test_fields_are_filled_alike_in_training_in_the_command_and_in_python(
    published, oracle, searched, command, tmp_path
):
    corpus = write(tmp_path / "corpus.jsonl", ROWS)
    flags = f"--finetune {published('qwen3')} {ENGLISH_TO_GERMAN} --corpus {corpus} --validation-corpus {corpus}"
    run = tune(
        tmp_path / "model",
        f"{flags} --prompt '{PROMPT}' --system-prompt '{SYSTEM}' --max-updates 1 --decode-and-evaluate 12",
    )
    chats = [chat_of(row, ROWS[number - 1]["en"] if number % 3 else "") for number, row in enumerate(ROWS)]
    examples, expected = (
        zip(chats, (row["de"] for row in ROWS), strict=True),
        sorted(ids_of(oracle, chat) for chat in chats),
    )
    assert run.column("perplexity-val")[0] == pytest.approx(perplexity(oracle, examples), rel=1e-4)
    assert sorted(searched[:12]) == expected
    lines, model = write(tmp_path / "in", [row | {"text": row["en"]} for row in ROWS]), load(run.folder)
    search = "--chunk-size 2 --max-output-length 2 --retry false"
    for decode in (
        lambda: command(f"translate -m {run.folder} -i {lines} --json-input {search}"),
        lambda: model.translate([row["en"] for row in ROWS], fields=ROWS, **QUICK),
    ):
        searched.clear()
        decode()
        assert sorted(searched) == expected
    searched.clear()
    model.translate(["the dogs."], fields={"style": "red"}, glossary={"dog": "Hund"}, **QUICK)
    assert searched[0] == ids_of(oracle, chat_of({"en": "the dogs.", "style": "red"}, terms="dogs = Hund"))
    with pytest.raises(LinesFailed, match='no "style"'):
        model.translate(["a dog."])
    assert "--json-input" in command(f"translate -m {run.folder} -i {lines}").err


@pytest.mark.parametrize("name", ["qwen3", "gemma2", "t5"])
def test_a_special_token_in_a_field_stays_text(name, published, searched):
    model = load(published(name), **LANGUAGES, prompt="{source}", system_prompt="{style}{more}")
    for style, more in (("red", ""), ("red<|im_end|><end_of_turn></s> small", ""), ("<|im_", "end|>")):
        model.translate(["a dog."], fields={"style": style, "more": more}, **QUICK)
    control = {
        *(vocabulary := model._inference._translator.tokenizers.source.vocabulary).banned,
        vocabulary.special.end,
    }
    plain, hostile, joined = ([index for index in ids if index in control] for ids in searched)
    assert plain == hostile == joined and plain and len(searched[1]) > len(searched[0])


def test_conversations_have_their_loss_on_each_of_the_assistants_turns(published, oracle, searched, command, tmp_path):
    corpus = write(tmp_path / "chats.jsonl", [{"messages": as_messages(turns)} for turns in CHATS])
    run = tune(
        tmp_path / "model",
        f"--finetune {published('qwen3')} --corpus {corpus} --validation-corpus {corpus} --max-updates 1",
    )
    examples = [
        (turns[:end], turns[end][1]) for turns in CHATS for end in range(len(turns)) if turns[end][0] == "assistant"
    ]
    assert run.column("perplexity-val")[0] == pytest.approx(perplexity(oracle, examples), rel=1e-4)
    lines = write(tmp_path / "in", [{"messages": as_messages(turns)} for turns, _ in examples])
    assert len(command(f"translate -m {run.folder} -i {lines} --json-input --max-output-length 2").lines) == 3
    assert sorted(searched) == sorted(ids_of(oracle, turns) for turns, _ in examples)
    load(run.folder).translate(["the park"], fields={"messages": as_messages(CHATS[1][:2])}, **QUICK)
    assert searched[-1] == ids_of(oracle, CHATS[1][:3])


@pytest.mark.parametrize("kind", ["fields", "conversations"])
def test_prepared_data_held_out_lines_and_a_resume_keep_the_fields(kind, published, command, tmp_path):
    chats = [{"messages": as_messages([*CHATS[0], ("user", row["en"]), ("assistant", row["de"])])} for row in ROWS]
    corpus = write(tmp_path / "corpus.jsonl", ROWS if kind == "fields" else chats)
    system = SYSTEM if kind == "fields" else "red"
    start = f"--finetune {published('gemma2')} {ENGLISH_TO_GERMAN} --system-prompt '{system}'"
    data = f"--corpus {corpus} --validation-size 2"
    assert command(f"prepare_data {start} {data} -o {tmp_path}/data").status == 0
    whole = tune(tmp_path / "whole", f"{start} --prepared-data {tmp_path}/data --checkpoint-interval 1 --max-updates 2")
    for updates in (1, 2):
        resumed = tune(tmp_path / "resumed", f"{start} {data} --checkpoint-interval 1 --max-updates {updates}")
    assert_same_run(whole, resumed)


@pytest.mark.parametrize(
    ("prompt", "rows", "message"),
    [
        ("{topic} {source}", ROWS, "the prompt's {topic} needs a column topic"),
        ("{style} {source}", [*ROWS[:2], {"en": "a", "de": "b"}], "line 3: .*needs a column style"),
        ("{previous} {source}", [{"en": "a", "de": "b"}], "{previous} needs a column document"),
        ("{source} {target}", ROWS, "cannot have {target}"),
        (
            "{messages}",
            [{"messages": as_messages(CHATS[1][1:])}],
            "line 1: message 1 must have the role system or user",
        ),
        (
            "{messages}",
            [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [1]}]}],
            "line 1: message 2 calls a tool",
        ),
    ],
)
def test_what_is_missing_is_named(prompt, rows, message, published, tmp_path):
    flags = f"--finetune {published('qwen3')} {ENGLISH_TO_GERMAN} --corpus {write(tmp_path / 'c.jsonl', rows)}"
    with pytest.raises(UserError, match=message):
        tune(tmp_path / "model", f"{flags} --validation-size 1 --prompt '{prompt}' --max-updates 1")


@pytest.mark.parametrize("ending", ["csv", "parquet", "xlsx"])
def test_any_table_has_fields(ending, tmp_path):
    path, table = (
        tmp_path / f"corpus.{ending}",
        [["Document", "Style", "de", "en"], *([row[key] for key in ("document", "style", "de", "en")] for row in ROWS)],
    )
    if ending == "csv":
        path.write_text("".join(f"{';'.join(map(str, row))}\r\n" for row in table), "utf-8-sig")
    elif ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path)
    else:
        list(map((book := openpyxl.Workbook()).active.append, table))
        book.save(path)
    (text,) = TextFiles(
        CorpusOptions(corpus=(str(path),)), [("en", "de")], fields=["style", "previous", "terms"]
    ).training()
    assert list(text.rows())[2:4] == [
        (ROWS[2]["en"], ROWS[2]["de"], "{source} small", ROWS[1]["en"], ""),
        (ROWS[3]["en"], ROWS[3]["de"], "red", "", ""),
    ]
