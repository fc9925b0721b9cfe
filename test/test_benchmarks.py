import importlib

import pytest

from test.helpers import ROOT


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "benchmarks").glob("[a-z]*.py")))
def test_what_a_benchmark_imports_still_exists(name):
    assert importlib.import_module(f"benchmarks.{name}").__doc__
