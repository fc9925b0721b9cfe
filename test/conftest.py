import contextlib
import functools
import gc
import os
from pathlib import Path
from unittest import mock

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
# Under this policy a thread that wakes up does not displace a running one. Otherwise gloo's threads displace the very
# thread whose lock they then spin on, and a collective takes three times as long. Child processes inherit it.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import pytest  # noqa: E402

from sockeye_like.data.audio import conditions  # noqa: E402
from sockeye_like.data.text import language_id  # noqa: E402
from sockeye_like.training.reporting import charts  # noqa: E402
from test.helpers import commands, runs, speech  # noqa: E402
from test.helpers.sharing import made_once  # noqa: E402
from test.helpers.tracing import use_tracer  # noqa: E402

# Each data report frees the language identifier, which takes a second to load again.
language_id._identifier = functools.cache(language_id._identifier)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for other processes."""
    return (os.cpu_count() or 1) + 1


def pytest_collection_finish():
    """Hides all that the imports have made from `gc.collect` and `gc.get_objects`, which many runs call."""
    gc.freeze()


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

    def learn(folder):
        learner = runs.Run(runs.write_corpus(folder, pairs=1500), folder / "model")
        learner.train(f"{runs.LEARNING} --decode-and-evaluate -1 --checkpoint-interval 125")

    folder = made_once(tmp_path_factory, "trained", learn)
    return runs.Run(folder, folder / "model")


@pytest.fixture(scope="session")
def learned(tmp_path_factory):
    """A function from an objective to a speech run that has learned the task. Tests must leave its folder alone."""
    corpus = made_once(tmp_path_factory, "sung", lambda folder: speech.write_corpus(folder, 300))

    def get(objective):
        def learn(folder):
            flags = f"{speech.LEARNING} --objective {objective} {speech.OBJECTIVES[objective]}"
            speech.SpeechRun(corpus, folder / objective).train(flags)

        return speech.SpeechRun(corpus, made_once(tmp_path_factory, f"learned-{objective}", learn) / objective)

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


@pytest.fixture(scope="session", autouse=True)
def no_plots():
    """A plot takes longer than most of these runs, those of fixtures included. Gives the real function."""
    real = charts.draw_plot
    with mock.patch.object(charts, "draw_plot", lambda *_: None):
        yield real


@pytest.fixture(autouse=True)
def plots_on_request(request, monkeypatch, no_plots):
    if "draws" in request.keywords:
        monkeypatch.setattr(charts, "draw_plot", no_plots)


@pytest.fixture(scope="session", autouse=True)
def noises_made_once():
    """Making them takes longer than most of these runs. test_conditions.py checks that they never differ."""
    with mock.patch("sockeye_like.tasks.speech.data.generated_noises", functools.cache(conditions.generated_noises)):
        yield


@pytest.fixture(autouse=True)
def short_rehearsals(monkeypatch):
    """No test looks at the times that a dry run measures."""
    monkeypatch.setattr("sockeye_like.training.forecast._MOST_UPDATES", 2)
    monkeypatch.setattr("sockeye_like.training.forecast._SHAPES", 1)
