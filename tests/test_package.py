"""The package imports its dependencies lazily, and reports how to install a missing extra."""

import subprocess
import sys

import pytest

import headstart


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_import_loads_no_large_dependency():
    loaded_modules = set(run_python("import sys, headstart; print(*sys.modules)").stdout.split())
    assert "headstart" in loaded_modules
    assert not loaded_modules & {"numpy", "torch", "sklearn", "pandas", "matplotlib"}


def test_missing_extra_error_contains_install_command():
    result = run_python("import sys, headstart; sys.modules['torch'] = None; headstart.initialize")
    assert "pip install" in result.stderr
    assert "[torch]" in result.stderr


def test_public_names_are_callable():
    assert all(callable(getattr(headstart, name)) for name in headstart.__all__)


def test_unknown_attribute_raises_attribute_error():
    with pytest.raises(AttributeError, match="unknown_name"):
        _ = headstart.unknown_name
