import re
import shutil

import pytest
import torch

from sockeye_like import UserError, load
from test.helpers import hf_text
from test.helpers.runs import LEARNING, LanguageModelRun, Run, assert_same_run, write_corpus


def test_a_student_learns_from_its_teacher_what_its_labels_lack(trained, tmp_path):
    corpus = shutil.copytree(trained.corpus, tmp_path / "corpus", ignore=shutil.ignore_patterns("model"))
    # The labels call every H a G.
    (corpus / "train.trg").write_text((corpus / "train.trg").read_text().replace("H", "G"))
    run = Run(corpus, tmp_path / "student")
    run.train(f"{LEARNING} --teacher-model {trained.folder} --teacher-share 0.9")
    # The student has never read an H, so what follows one is anyone's guess.
    assert [line[0] for line in load(run.folder).translate(["a h", "b h c", "a g c"], greedy=True)] == list("HHG")
    assert re.search(f"90%.*{trained.folder}", run.log)


@pytest.mark.parametrize("flags", ["--r-drop 1", "--amp --amp-dtype bfloat16 --amp-level O2"])
def test_several_teachers_count_alike_and_a_run_resumes_exactly(trained, run, flags):
    twice, resumed = run.beside("twice"), run.beside("resumed")
    flags += f" --checkpoint-interval 2 --teacher-model {trained.folder}"
    for student, more in ((run, "4"), (resumed, "2"), (resumed, "4"), (twice, f"4 --teacher-model {trained.folder}")):
        student.train(f"{flags} --max-updates {more}")
    assert_same_run(run, resumed)
    assert_same_run(run, twice)


def test_a_changed_teacher_is_noticed_on_a_resume(trained, run, tmp_path):
    teacher = shutil.copytree(trained.folder, tmp_path / "teacher")
    run.train(f"--teacher-model {teacher} --max-updates 1")
    torch.save(trained.weights("params.00001"), teacher / "params.best")
    with pytest.raises(UserError, match="--teacher-model"):
        run.train(f"--teacher-model {teacher} --max-updates 2")


def test_a_teacher_that_does_not_fit_is_refused(command, trained, run, tmp_path):
    other = Run(write_corpus(tmp_path / "other", seed=1), tmp_path / "teacher")
    other.train("--max-updates 1 --weight-tying-type trg_softmax")
    language_model = LanguageModelRun(run.corpus / "train.trg", tmp_path / "lm")
    language_model.train(f"--max-updates 1 --target-vocab {trained.folder}/vocab.trg.0.json")
    for teachers, message in {
        other.folder: f"{other.folder}.*--weight-tying-type",
        f"{trained.folder} {other.folder}": f"{other.folder}.*--finetune",
        language_model.folder: f"{language_model.folder}.*task",
        f"{trained.folder} --teacher-share 0": "--teacher-share",
    }.items():
        with pytest.raises(UserError, match=message):
            run.train(f"--teacher-model {teachers} --dry-run")


def test_a_language_model_has_a_teacher_too(run, tmp_path):
    teacher, student, alone = (LanguageModelRun(run.corpus / "train.trg", tmp_path / name) for name in "abc")
    teacher.train("--max-updates 10")
    student.train(f"--max-updates 2 --teacher-model {teacher.folder}")
    alone.train("--max-updates 2")
    assert not student.weights()["output.bias"].equal(alone.weights()["output.bias"])


def test_a_pretrained_model_that_is_its_own_teacher_has_nothing_to_learn(command, run, tmp_path):
    hf_text.build(hf_text.FAMILIES["marian"], folder := tmp_path / "marian")
    norms, data = [], f"{' '.join(run.words()[:10])} --teacher-model {folder} --max-updates 1 --log-interval 1"
    assert re.search("--teacher-model.*--finetune", command(f"train {data}").err)
    for share in (1, 0.5):
        flags = f"--finetune {folder} --teacher-share {share} --transformer-dropout-prepost 0 --overwrite-output"
        assert command(f"train {data} {flags} --decode-and-evaluate 0").status == 0
        norms.append(float(run.log.rpartition("gradient norm ")[2].split(",")[0]))
    assert norms[0] < 1e-3 * norms[1]
