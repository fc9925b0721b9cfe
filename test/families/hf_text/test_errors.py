"""Each names the cause and the remedy, before any data is read."""

import hashlib
import http.server
import importlib.util
import json
import re
import shutil
import threading

import huggingface_hub
import pytest
import transformers

import sockeye_like
from sockeye_like.core.errors import UserError
from sockeye_like.core.languages import english_name, model_code
from test.helpers import hf_text, processes
from test.helpers.hf_text import ENGLISH_TO_GERMAN

COMMIT = "c0ffee" * 6 + "0000"


@pytest.fixture
def refused(run, monkeypatch):
    def tripwire(*_):
        raise AssertionError("The data was read.")

    monkeypatch.setattr("sockeye_like.storage.lines._whole_lines", tripwire)

    def check(flags, message, words=lambda words: words):
        with pytest.raises(UserError, match=message):
            sockeye_like.train.train(words(run.words(flags)))

    return check


@pytest.fixture
def hub(published, monkeypatch, tmp_path):
    """A server on this machine that answers as the hub does, with one public and one gated model."""
    files = {path.name: path.read_bytes() for path in published("t5").iterdir() if path.is_file()}
    files["model.fp32-00001-of-00001.safetensors"] = b"never read"
    files["model.safetensors-00001-of-00001.safetensors"] = b"named as some publishers name their shards"
    digests = {name: hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest() for name, data in files.items()}

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers, body = self.path.partition("?")[0], 200, {}, b""
            if "maker/gated" in path:
                status, headers = 403, {"X-Error-Code": "GatedRepo"}
            elif "maker/tiny" not in path:
                status, headers = 404, {"X-Error-Code": "RepoNotFound"}
            elif "/tree/" in path:
                listing = [
                    {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                    for name, data in files.items()
                ]
                body = json.dumps(listing).encode()
            elif path.startswith("/api/"):
                siblings = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "maker/tiny", "sha": COMMIT, "siblings": siblings}).encode()
            else:
                name = path.rpartition("/")[2]
                body, headers = files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{digests[name]}"'}
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        use_hub(monkeypatch, server.server_port, tmp_path / "cache")
        yield server
        server.shutdown()


def use_hub(monkeypatch, port, cache):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


def test_a_hub_model_trains_and_its_folder_then_needs_neither_hub_nor_cache(hub, run, tmp_path, monkeypatch):
    flags = f"--finetune maker/tiny {ENGLISH_TO_GERMAN} --lora-rank 2"
    run.train(f"{flags} --max-updates 1")
    assert COMMIT in run.log and not list(tmp_path.glob("cache/**/*fp32*"))
    assert list(tmp_path.glob("cache/**/model.safetensors-00001-*"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert sockeye_like.load("maker/tiny", source_lang="en", target_lang="de").translate(["a dog."], greedy=True)
    shutil.rmtree(tmp_path / "cache")
    assert run.train(f"{flags} --max-updates 2").updates == 2
    assert len(sockeye_like.load(run.folder).translate(["a dog."], greedy=True)) == 1


def test_a_gated_or_misspelled_name(hub, refused):
    refused("--finetune maker/gated", "huggingface.co/maker/gated.*hf auth login")
    refused("--finetune maker/tniy", "maker/tniy.*hf auth login")


def test_no_network(refused, monkeypatch, tmp_path):
    use_hub(monkeypatch, processes.free_port(), tmp_path / "cache")
    refused("--finetune maker/tiny", "maker/tiny.*--local-dir")


def test_a_missing_extra(published, refused, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *more: None if name == "peft" else find(name, *more))
    refused(f"--finetune {published('t5')}", r"peft.*pip install 'sockeye-like\[pretrained\]'")
    refused("--finetune modle", r"modle.*sockeye-like\[pretrained\]")


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("nllb", "--target-lang de", "--source-lang.* 202 "),
        ("marian-multilingual", "", "--target-lang"),
        ("t5", "--source-lang en", "--target-lang.*--prompt"),
        ("nllb", "--source-lang en --target-lang deu_Cyrl", "deu_Cyrl.*deu_Latn"),
        ("gpt2", "--source-lang en --target-lang xq", "'xq'"),
        ("gpt2", "--prompt 'Translate: {source}'", "--prompt"),
        ("gpt2", "--prompt Translate:", "--prompt.*{source}"),
        (
            "marian",
            "--num-layers 3 --subword-sampling 0.1",
            "--num-layers, --subword-sampling",
        ),
        ("marian", "--language-tag source", "--language-tag.*--source-lang"),
        ("marian-separate", "--extend-vocab", "--extend-vocab"),
    ],
)
def test_languages_prompts_and_flags(name, flags, message, published, refused):
    refused(f"--finetune {published(name)} {flags}", message)


def test_an_encoder_decoder_is_no_language_model(published, refused):
    refused(f"--finetune {published('t5')} --task lm", "--task lm", lambda words: words[2:4] + words[6:])


def test_a_prompt_is_not_for_our_own_models(trained, refused):
    refused("--prompt '{source} x'", "--prompt")
    with pytest.raises(UserError, match="--prompt"):
        sockeye_like.load(trained.folder, prompt="{source} x")


def test_a_direction_that_the_model_lacks_is_warned_of(published, caplog):
    sockeye_like.load(published("marian"), source_lang="eng", target_lang="fr")
    assert re.search("en to de.*eng to fr", caplog.text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "code.Config"}}, "novel.*code"),
        ({"model_type": "novel"}, "transformers.*novel"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"architectures": ["GPT2ForSequenceClassification"]}, "GPT2ForSequenceClassification"),
        ({"model_type": "vit", "architectures": ["ViTModel"]}, "ViTModel"),
        ({"n_layer": 3}, " 12 "),
        ({"n_embd": 32}, "other.*damaged"),
    ],
)
def test_another_kind_of_model(changes, message, published, refused, tmp_path):
    folder = shutil.copytree(published("gpt2"), tmp_path / "other")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    (folder / "code.py").write_text("raise SystemExit('Remote code was run.')")
    refused(f"--finetune {folder} {ENGLISH_TO_GERMAN}", message)


def test_a_speech_model(refused, tmp_path):
    transformers.WhisperConfig(architectures=["WhisperForConditionalGeneration"]).save_pretrained(tmp_path / "whisper")
    refused(f"--finetune {tmp_path}/whisper", "speech/finetune")


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("tokenizer*", None, "tokenizer.save_pretrained"),
        ("model.safetensors", None, r"model\*.safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "other.*damaged"),
        ("config.json", b"{", "config.json"),
    ],
)
def test_an_incomplete_folder(pattern, content, message, published, refused, tmp_path):
    folder = shutil.copytree(published("gpt2"), tmp_path / "other")
    for path in folder.glob(pattern):
        path.write_bytes(content) if content else path.unlink()
    refused(f"--finetune {folder} {ENGLISH_TO_GERMAN}", message)


def test_an_architecture_that_does_not_fit_is_refused_by_name(refused, tmp_path):
    folder = hf_text.build(hf_text.SCALED, tmp_path / "scaled")
    refused(f"--finetune {folder} {ENGLISH_TO_GERMAN}", "CohereForCausalLM.*logits")


@pytest.mark.parametrize(
    ("wanted", "codes", "expected"),
    [
        ("de", "deu_Latn eng_Latn", "deu_Latn"),
        ("DE", "de_DE en_XX", "de_DE"),
        ("deu", "de en", "de"),
        ("pt-BR", "por_Latn", "por_Latn"),
        ("pt-BR", "por pob", "pob"),
        ("pt", "pob por", "por"),
        ("pt-PT", "pob por", "por"),
        ("fr-CA", "fr fr_BE fr_CA", "fr_CA"),
        ("ps", "pbt_Arab pes_Arab", "pbt_Arab"),
        ("qu", "quy_Latn qub_Latn", None),
        ("zh", "zho_Hans zho_Hant yue_Hant", "zho_Hans"),
        ("zh-TW", "zho_Hans zho_Hant", "zho_Hant"),
        ("ar", "arb_Latn arb_Arab ary_Arab", "arb_Arab"),
        ("no", "nno_Latn nob_Latn", "nob_Latn"),
        ("prs", "pes_Arab prs_Arab", "prs_Arab"),
        ("sr-Latn", "srp_Cyrl", None),
        ("de", "fra", None),
    ],
)
def test_plain_codes_find_the_models_own(wanted, codes, expected):
    assert model_code(wanted, codes.split()) == expected


def test_names_of_languages():
    assert list(map(english_name, ["de", "ron_Latn", "Klingon"])) == ["German", "Romanian", "Klingon"]
    assert list(map(english_name, ["zh", "zh-TW", "en-US"])) == ["Chinese", "Chinese (Traditional)", "English"]


def test_prepared_data_keeps_its_direction(published, run, command, tmp_path):
    start = f"--finetune {published('nllb')}"
    text = f"-s {run.corpus}/train.src -t {run.corpus}/train.trg -o {tmp_path}/data"
    assert command(f"prepare_data {text} {start} {ENGLISH_TO_GERMAN}").status == 0
    start += f" --prepared-data {tmp_path}/data --max-updates 1"
    with pytest.raises(UserError, match="en to de.*de to en"):
        run.train(f"{start} --source-lang de --target-lang en")
    assert run.train(f"{start} --source-lang eng_Latn --target-lang deu_Latn").updates == 1


def test_a_teacher_needs_the_students_prompt(published, run):
    start = f"--finetune {published('t5')} {ENGLISH_TO_GERMAN} --max-updates 1"
    run.train(f"{start} --prompt 'a {{source}}'")
    with pytest.raises(UserError, match="--teacher-model.*--prompt"):
        run.beside("student").train(f"{start} --teacher-model {run.folder}")


def test_what_an_export_loses_is_told(published, run, command, tmp_path):
    flags = f"{ENGLISH_TO_GERMAN} --format transformers --dtype float16 --prompt 'de: {{source}}'"
    assert re.search("Warning.*float16", command(f"export -m {published('t5')} -o {tmp_path}/out {flags}").err)
    run.train(f"--finetune {tmp_path}/out {ENGLISH_TO_GERMAN} --max-updates 1")
    assert re.search(f"WARNING {tmp_path}/out.*--prompt", run.log)


def test_a_strategy_that_freezes_nothing_is_told(published, run):
    flags = "--fixed-param-strategy encoder_and_source_embeddings --max-updates 1"
    run.train(f"--finetune {published('llama')} {ENGLISH_TO_GERMAN} {flags}")
    assert re.search("WARNING --fixed-param-strategy", run.log)
