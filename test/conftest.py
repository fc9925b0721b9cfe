import gc
import os
from pathlib import Path

# Tests run side by side, and bit-equality holds only at equal thread counts. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "helpers" / "children"), os.getenv("PYTHONPATH")])
)
# No test cuts the power. Those of syncing watch the calls.
os.fsync = lambda _: None
# torch and transformers bring millions of objects, which the collector would go through again and again.
gc.set_threshold(50_000, 20, 100)

import pytest  # noqa: E402

from test.helpers import commands, runs, speech  # noqa: E402
from test.helpers.tracing import use_tracer  # noqa: E402


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for other processes."""
    return (os.cpu_count() or 1) + 1


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Models that tests convert for CTranslate2 stay out of the user's cache."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return runs.write_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture
def run(corpus, tmp_path, request):
    kind = runs.EagerRun if request.node.get_closest_marker("eager") else runs.Run
    return kind(corpus, tmp_path / "model")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A model that has learned the task. Tests must leave its folder alone."""
    folder = tmp_path_factory.mktemp("trained")
    learner = runs.Run(runs.write_corpus(folder, pairs=1500), folder / "model")
    learner.train(f"{runs.LEARNING} --decode-and-evaluate -1 --checkpoint-interval 125")
    return learner


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A function from an objective to a speech run that has learned the task. Tests must leave its folder alone."""
    corpus = speech.write_corpus(tmp_path_factory.mktemp("sung"), 300)

    def get(objective):
        run = speech.SpeechRun(corpus, corpus / objective)
        if not run.folder.exists():
            run.train(f"{speech.LEARNING} --objective {objective} {speech.OBJECTIVES[objective]}")
        return run

    return get


@pytest.fixture(params=["torch.jit.trace", "torch.export"])
def tracer(request, monkeypatch):
    """Runs a test under each kind of trace, and gives its name as the log has it."""
    use_tracer(monkeypatch, request.param)
    return request.param


@pytest.fixture
def command(capsys):
    return lambda line: commands.run_command(capsys, line)


@pytest.fixture
def text_file(tmp_path):
    def write(content, name="input"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture(autouse=True)
def no_plots(request, monkeypatch):
    """A plot takes longer than most of these runs."""
    if "draws" not in request.keywords:
        monkeypatch.setattr("sockeye_like.training.reporting.charts.draw_plot", lambda *_: None)


@pytest.fixture(autouse=True)
def short_rehearsals(monkeypatch):
    """No test looks at the times that a dry run measures."""
    monkeypatch.setattr("sockeye_like.training.forecast._MOST_UPDATES", 2)
    monkeypatch.setattr("sockeye_like.training.forecast._SHAPES", 1)
