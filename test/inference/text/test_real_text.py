"""Paragraphs, spans, capitals and terms, through a small model of raw text that knows nothing of them."""

import json
import math
import re
import statistics
from unittest import mock

import pytest
import sacrebleu

from sockeye_like import LinesFailed, Metric, load
from sockeye_like.core.errors import UserError
from sockeye_like.families.transformer.model import EncoderDecoder
from sockeye_like.inference.text.torch_engine import TorchEngine
from sockeye_like.inference.text.translator import Translator
from test.helpers import runs
from test.helpers.processes import python
from test.helpers.raw_text import LINE, PAIRS, TRANSLATION, run_on

pytestmark = pytest.mark.xdist_group("real text")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    run = run_on(tmp_path_factory.mktemp("raw"), PAIRS)
    run.train(f"{runs.LEARNING} --max-updates 300 --subword bpe --subword-vocab-size 150")
    return run.folder


@pytest.fixture(scope="module", params=["torch", "ctranslate2"])
def either(request, folder):
    """For CTranslate2, an export that is given back."""
    pytest.importorskip(request.param)
    if request.param == "torch":
        return load(folder)
    assert python("-m", "sockeye_like.export", "-m", folder, "-o", folder.with_name("exported")).returncode == 0
    return load(folder.with_name("exported"))


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


def test_a_paragraph_gives_its_sentences_on_one_line(either):
    sources, targets = map(" ".join, zip(*PAIRS[::30], strict=True))
    assert either.translate([sources, "", LINE]) == [targets, "", TRANSLATION]
    assert either.translate([sources], split_sentences=False, retry=False) != [targets]
    assert either.translate([sources], split_sentences=False) == [targets]


def test_a_paragraphs_score_is_that_of_all_its_tokens(model):
    first, second, both = (
        model.nbest([line], 2, length_penalty_alpha=0)[0] for line in (LINE, PAIRS[9][0], f"{LINE} {PAIRS[9][0]}")
    )
    assert [hypothesis.score for hypothesis in both] == pytest.approx(
        [a.score + b.score for a, b in zip(first, second, strict=True)]
    )
    assert both[0].tokens == first[0].tokens + second[0].tokens


def test_a_model_of_paragraphs_gets_them_whole(tmp_path, monkeypatch):
    run = run_on(tmp_path, [(f"{source} {source}", f"{target} {target}") for source, target in PAIRS])
    run.train("--max-updates 1 --subword bpe")
    monkeypatch.setattr("sockeye_like.tokenizers.sentences.sentence_starts", None)
    assert len(load(run.folder).translate([f"{LINE} {LINE}"], retry=False)) == 1


def test_tags_follow_their_words_across_a_change_of_order(either):
    lines = {
        'The dog has <b>seen</b> a <a id="x">bird</a>. 😀': 'Der Hund hat einen <a id="x">Vogel</a> <b>gesehen</b>. 😀',
        "<p>The <i>king</i> has found a fish.</p>{0}": "<p>Der <i>König</i> hat einen Fisch gefunden.</p>{0}",
    }
    assert either.translate(lines) == list(lines.values())


@pytest.mark.parametrize("span", ["{name}", "%s", "https://a.org/x_y?z=1", "4711", "§7"])
def test_a_span_that_the_model_cannot_spell_comes_through(span, either):
    (found,) = either.nbest([f"The {span} has heard a {span}."], 3, protect_pattern=r"§\d")
    assert [hypothesis.text.count(span) for hypothesis in found] == [2] * 3
    (kept,), (lost,) = (
        either.translate([f"The dog has seen a {span}."], **more)
        for more in ({"protect_pattern": r"§\d"}, {"protect": False, "retry": False})
    )
    assert kept.count(span) == 1 and "Hund" in kept and span not in lost


def test_spans_come_through_beside_a_prefix(model):
    (output,) = model.translate(["The {x} has seen a <b>bird</b>."], target_prefixes=["Der {x}"])
    assert output.startswith("Der {x}") and re.findall(r"\{x\}|</?b>", output) == ["{x}", "<b>", "</b>"]


def test_a_line_with_very_many_spans_is_cut_even_beside_a_prefix(model):
    (output,) = model.translate(["The dog " + "{}" * 3000], target_prefixes=["Der"])
    assert "Der" in output and output.count("{}") == 3000


def test_constraints_on_a_line_without_words_are_met_or_refused(model):
    assert "Hund" in model.translate(["{} {}"], constraints=[["Hund"]])[0]
    with pytest.raises(UserError, match="constraints"):
        model.translate(["{} " * 200], constraints=[["Hund"]])


def test_the_unknown_token_is_neither_dropped_nor_left_as_a_tag(trained):
    lines = ["a b c", "a <b>b</b> c"]
    plain, tagged = load(trained.folder).translate(lines, target_prefixes=["<unk>"] * 2, protect=True)
    assert "<unk>" in plain and "⁇" in tagged and re.findall("<.*?>", tagged) == ["<b>", "</b>"]


def test_capitals_and_title_case(model):
    assert model.translate([LINE.title()]) == [TRANSLATION]
    assert model.translate([f"<b>{LINE.upper()}</b>"]) == [f"<b>{TRANSLATION.upper()}</b>"]


def test_a_tokenized_model_is_as_before(trained):
    lines = ["a b . C {d} <b> e", "A B C D"]
    assert load(trained.folder).translate(lines) == load(trained.folder).translate(
        lines, protect=False, split_sentences=False
    )
    assert "{d}" in load(trained.folder).translate(lines, protect=True)[0]


@pytest.mark.parametrize("content", ["dog\tKöter\nblue bird\tBlaumeise\n", "\ufeffTarget;Source\r\nKöter;dog\r\n;\r\n"])
def test_a_glossary(content, folder, command, text_file):
    lines = text_file(f"{LINE} The man has seen a dog.\nThe king has seen a bird.\n")
    first, second = command(
        f"translate -m {folder} -i {lines} --glossary {text_file(content, 'terms')} --batch-size 4"
    ).lines
    assert len(re.findall(r"\bKöter\b", first)) == 2 and second == "Der König hat einen Vogel gesehen."


def test_a_term_is_found_in_any_form_and_used_on_either_engine(either):
    lines = ["The dogs have seen a bird.", LINE, LINE]
    first, second, third = either.translate(lines, glossary=[{"dog": "Köter"}, {"bird": "Adler"}, None])
    assert "Köter" in first and "Adler" in second and "Köter" not in second and third == TRANSLATION
    # The model's own word is a form of the term already.
    assert either.translate([LINE], glossary={"bird": "Vögel"}) == [TRANSLATION]


def test_a_term_takes_its_words_place_and_is_scored_as_any_translation(either):
    ((best,),) = either.nbest([LINE], 1, glossary={"dog": "Koch", "bird": "Fisch"}, retry=False)
    assert best.text == "Der Koch hat einen Fisch gesehen." and not best.faults
    assert best.score == pytest.approx(either.score([LINE], [best.text])[0], abs=1e-3)


def test_mbr_takes_the_sample_that_is_most_like_the_others(model, folder, command, text_file, monkeypatch):
    lines, pools, encoded = ["The a has king.", "The fish cook seen the."], [], []

    def mean_chrf(hypotheses, references, sources):
        pools.append((sources[0], references))
        return statistics.fmean(sacrebleu.sentence_chrf(hypotheses[0], [sample]).score for sample in references)

    encode = EncoderDecoder.encode
    monkeypatch.setattr(EncoderDecoder, "encode", lambda *given: encoded.append(len(given[1])) or encode(*given))
    by_sacrebleu = model.translate(lines, mbr=16, mbr_metric=Metric("chrf", mean_chrf), retry=False, protect=False)
    assert sum(encoded) == len(lines) and dict(pools).keys() == set(lines)
    assert all(len(samples) == 16 and len(set(samples)) > 1 for _, samples in pools)
    path = text_file("\n".join(lines))
    assert (
        command(f"translate -m {folder} -i {path} --mbr 16 --retry false --protect false --batch-size 1").lines
        == by_sacrebleu
    )
    shortest = model.translate(
        lines, mbr=16, mbr_metric=Metric("length", lambda found, _: len(found[0]), False), retry=False, protect=False
    )
    assert list(map(len, shortest)) == [min(map(len, dict(pools)[line])) for line in lines]
    assert "Köter" in model.translate([f"<b>{LINE}</b> {LINE}"], mbr=4, glossary={"dog": "Köter"})[0]


def test_terms_are_used_in_sampling_too(model):
    assert "Köter" in model.translate([LINE], glossary={"dog": "Köter"}, sample=2, seed=1)[0]


def test_the_terms_of_a_json_line_go_before_those_of_the_file(folder, command, text_file):
    requests = [{"text": LINE, "glossary": {"dog": "Koch"}}, {"text": LINE}, {"text": LINE, "glossary": {"dog": 1}}]
    path, terms = text_file("\n".join(map(json.dumps, requests))), text_file("dog\tKönig\nbird\tFisch\n", "terms")
    result = command(f"translate -m {folder} -i {path} --json-input --glossary {terms}")
    assert [re.findall("Koch|König|Fisch", line)[:2] for line in result.out.splitlines()[:2]] == [
        ["Koch", "Fisch"],
        ["König", "Fisch"],
    ]
    assert result.status == 2 and 'line 3: "glossary" must be an object of strings' in result.err


@pytest.mark.long
def test_a_model_learns_to_use_a_term_that_is_given_beside_its_word(tmp_path, monkeypatch):
    """Each noun has two translations, so only the term tells which is wanted."""
    others = {"Hund": "Köter", "Vogel": "Adler", "Fisch": "Hecht", "Mann": "Kerl", "König": "Fürst", "Koch": "Wirt"}
    varied = [
        (source, re.sub(word, others[word], target, count=1))
        for source, target in PAIRS
        for word in others
        if word in target
    ]
    run = run_on(tmp_path, [*PAIRS, *varied] * 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sockeye_like.data.text.term_examples._FUNCTION_WORDS", 3)
        run.train(f"{runs.LEARNING} --max-updates 900 --subword bpe --subword-vocab-size 200 --term-augmentation 1")
    monkeypatch.setattr(
        Translator, "translate", spy := mock.create_autospec(Translator.translate, side_effect=Translator.translate)
    )
    for engine in ("torch", "ctranslate2"):
        model = load(run.folder, engine=engine)
        for term in ("Hund", "Köter"):
            (shown,) = model.translate([LINE.replace("dog", f"[dog = {term}]")], retry=False, protect=False)
            assert shown.startswith(f"Der {term} hat")
            assert model.translate([LINE], glossary={"dog": term}) == [shown]
    assert sum("[dog = " in request.text for call in spy.call_args_list for request in call.args[1]) > 4


def test_a_sentence_that_ends_in_two_colons_gains_no_period(model):
    assert model.translate([f"{LINE[:-1]}::"]) == [f"{TRANSLATION[:-1]}::"]


def test_white_space_and_code_stay(model, folder, command, text_file):
    lines = [f"    {LINE}  {LINE} ", "```", LINE, "```", f"- {LINE}\t{LINE}", "  "]
    expected = [line if line == LINE else line.replace(LINE, TRANSLATION) for line in lines]
    assert model.translate(lines) == expected and model.translate(["\r\n".join(lines)]) == ["\r\n".join(expected)]
    assert command(f"translate -m {folder} -i {text_file(chr(10).join(lines))} --chunk-size 2").lines == expected


def test_the_branches_of_a_message_are_translated(either):
    message = "{g, select, a {%s} other {{n, plural, one {# %s} other {%s}}}}"
    (output,) = either.translate([message % (LINE, LINE, LINE)])
    assert re.sub(r"one \{[^{}]*#[^{}]*\}", "one {}", output) == message.replace("# %s", "") % (
        TRANSLATION,
        TRANSLATION,
    )


def test_what_fails_a_check_gives_way_or_is_named(model, folder, command, text_file):
    clauses = ", ".join([LINE[:-1]] * 5) + "."
    ((dropping,), (numbered,)) = model.nbest([clauses, "The dog has seen 12.5 bird."], 1, retry=False, protect=False)
    assert dropping.faults == ("omission",) and numbered.faults == ("number",)
    ((whole,), (numbered,)) = model.nbest([clauses, "The dog has seen 12.5 bird."], 1, protect=False)
    assert whole.text.count("gesehen") > 1 and "12.5" in numbered.text and whole.faults == numbered.faults == ()
    path = text_file(f"{LINE}\n{clauses}\n")
    result = command(f"translate -m {folder} -i {path} --retry false --output-type json")
    assert [json.loads(line).get("faults") for line in result.lines] == [None, ["omission"]]
    assert result.status == 0 and re.search("1 with a sentence .* left out .line 2.", result.err)


def test_constraints_and_avoid(model, folder, command, text_file):
    requests = [
        {"text": LINE, "constraints": ["König", "Жук"]},
        {"text": LINE, "avoid": ["Hund", "einen Vogel"]},
        {"text": f"{LINE} The king has found a fish.", "constraints": ["gehört", "König"], "avoid": ["gefunden"]},
        {"text": LINE, "constraints": ["ein Hund"], "avoid": ["Hund"]},
        {"text": LINE, "target_prefx": "Der Koch", "id": 5},
    ]
    path = text_file("".join(json.dumps(request) + "\n" for request in requests))
    result = command(f"translate -m {folder} -i {path} --json-input --nbest-size 2 --prevent-unk --strip-unknown-words")
    outputs = list(map(json.loads, result.out.splitlines()))
    for request, output in zip(requests[:3], outputs, strict=False):
        for text in output["translations"]:
            assert all(re.search(rf"\b{phrase}\b", text) for phrase in request.get("constraints", ())), text
            assert not any(re.search(rf"\b{phrase}\b", text) for phrase in request.get("avoid", ())), text
    assert result.status == 2 and "'Hund'" in outputs[3]["error"]
    assert re.search('line 5: .*"target_prefx".*"target_prefix"', result.err) and '"id"' not in result.err
    assert model.translate([LINE], avoid=[["Hund", "einen Vogel"]]) == [outputs[1]["translation"]]
    assert "Koch" in model.translate([LINE], glossary={"bird": "Koch"})[0]


def test_a_constraint_goes_to_its_sentence_after_a_few_searches_however_long_the_paragraph(model, monkeypatch):
    search, searched = TorchEngine.search, []
    monkeypatch.setattr(TorchEngine, "search", lambda *given: searched.extend(given[1]) or search(*given))
    sentences = [LINE] * 7 + ["The king has heard a fish."] + [LINE] * 4
    phrases = ["König hat einen Koch", "Жук", "Mann", "gefunden"]
    (output,) = model.translate([" ".join(sentences)], constraints=[phrases])
    assert all(phrase in output for phrase in phrases) and "Der König hat einen Fisch gehört." not in output
    assert output.count(TRANSLATION) >= 8 and len(searched) <= len(sentences) + 4 * len(phrases)


def test_a_line_whose_constraints_cannot_be_met_fails_alone(model, folder, command, text_file):
    lines = [LINE, LINE, "{} " * 200, " ".join([LINE] * 4), LINE, LINE]
    constraints = [[], ["Koch " * 30], ["Hund"], ["Koch " * 30], ["Koch"], []]
    with pytest.raises(LinesFailed, match="^Line 2: .*--max-output-length.* 3 lines") as caught:
        model.translate(lines, constraints=constraints, max_output_length=20)
    texts = [best.text for (best,) in caught.value.results]
    assert list(caught.value.causes) == [1, 2, 3] and "Koch" in texts[4]
    assert texts[:4] + texts[5:] == [TRANSLATION, "", "", "", TRANSLATION]
    requests = [
        json.dumps({"text": line, "constraints": phrases}) for line, phrases in zip(lines, constraints, strict=True)
    ]
    path = text_file("\n".join(["not JSON", *requests]))
    result = command(f"translate -m {folder} -i {path} --json-input --max-output-length 20 --batch-size 4")
    assert result.status == 2 and result.out.splitlines() == ["", *texts]
    assert re.search("line 3: .*--max-output-length", result.err) and re.search(r"4\D+7\b", result.error)


def test_a_term_may_hold_a_code_beside_other_spans(model):
    (output,) = model.translate(["The {x} has seen a <b>BMW X5</b>."], glossary={"BMW X5": "Wagen X5"})
    assert (
        "Wagen X5" in re.sub("</?b>", "", output) and [output.count(span) for span in ("{x}", "<b>", "X5")] == [1] * 3
    )


def test_constraints_on_tokenized_text(trained):
    (output,) = load(trained.folder).translate(["a b c"], constraints=[["H G"]], avoid=[["B"]], greedy=True)
    assert "H G" in output and "B" not in output


def test_what_cannot_be_enforced_is_refused(model, folder, text_file):
    for search, message in (
        ({"constraints": [["a"]], "sample": 0}, "--sample"),
        ({"glossary": [{}, {}]}, "a dict for each"),
        ({"glossary": text_file("dog\tHund\ndog\tKöter\n")}, "line 2: .*'dog'.*'Köter'.*'Hund'"),
        ({"constraints": ["Hund"]}, "constraints.*list"),
        ({"constraints": [["Der Hund hat einen"]], "max_output_length": 2}, "--max-output-length"),
        ({"protect_pattern": "("}, "protect.pattern"),
    ):
        with pytest.raises(UserError, match=message):
            model.translate([LINE], **search)


def test_a_learned_brevity_penalty_covers_a_whole_paragraph(tmp_path):
    run = run_on(tmp_path, PAIRS)
    run.train("--max-updates 1 --subword bpe --length-task ratio --execution eager")
    search = {"brevity_penalty_type": "learned", "max_output_length": 2}
    (single,), (both,) = load(run.folder).nbest([LINE, f"{LINE} {LINE}"], 1, length_penalty_alpha=0, **search)
    assert both.tokens == single.tokens * 2 and single.score < both.score < math.inf


@pytest.mark.parametrize(
    ("name", "page"),
    [
        ("page.md", "---\ntitle: The dog\n---\n\n- {}\n\n<!--\nThe dog\n-->\n\n    The dog\n\n<div>\n{}\n</div>\n"),
        ("page.html", "<style>\nthe dog\n</style>\n<p\n  id='a'>{}</p>\n<pre>\nThe dog\n</pre>\n<p>{}</p>\n"),
    ],
)
def test_a_document_keeps_its_code_and_its_wrapped_sentences_are_translated_whole(
    folder, command, tmp_path, name, page
):
    wrapped = LINE.replace(" seen", "\nseen")
    (tmp_path / name).write_text(page.format(wrapped, wrapped))
    assert command(f"translate -m {folder} -i {tmp_path / name}").out == page.format(TRANSLATION, TRANSLATION)


def test_a_list_keeps_its_numbers_unless_they_may_be_ordinals(model, folder, command, tmp_path):
    page = "1. {0}\n> - 12) {0}\n```\n3. The dog\n```"
    assert model.translate([page.format(LINE)]) == [page.format(TRANSLATION)]
    run = run_on(tmp_path, PAIRS)
    run.train("--subword bpe --source-lang de --target-lang en --max-updates 1")
    for name, is_kept in (("page.md", True), ("page.txt", False)):
        (tmp_path / name).write_text(f"1. {LINE}")
        with mock.patch.object(Translator, "translate", autospec=True, side_effect=Translator.translate) as translate:
            assert command(f"translate -m {run.folder} -i {tmp_path / name} --retry false").status == 0
        assert (translate.call_args_list[0].args[1][0].text == LINE) == is_kept
