"""Importing the package has no side effects, and defers optional and slow dependencies."""

import importlib
import subprocess
import sys

import pytest

EXTRA_PACKAGES = {"ag_ui", "mcp", "psycopg", "psycopg_pool", "rich", "starlette", "temporalio"}
DEFERRED_PACKAGES = {"aiohttp", "genai_prices", "jsonschema", "structlog", "trio"}


def test_import_loads_no_extra_and_prints_nothing(tmp_path):
    output_path = tmp_path / "modules.txt"
    code = """
import pathlib, sys
import anthropic
baseline = set(sys.modules)
import callstream
pathlib.Path(sys.argv[1]).write_text(" ".join(set(sys.modules) - baseline))
"""
    process = subprocess.run([sys.executable, "-c", code, output_path], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
    loaded_packages = {name.partition(".")[0] for name in output_path.read_text().split()}
    assert "callstream" in loaded_packages
    assert loaded_packages & (EXTRA_PACKAGES | DEFERRED_PACKAGES) == set()
    assert "callstream._state" not in output_path.read_text().split()


@pytest.mark.parametrize(("extra", "package"), [("console", "rich"), ("mcp", "mcp"), ("temporal", "temporalio")])
def test_missing_extra_is_reported_with_an_install_command(extra, package, monkeypatch):
    prefixes = (f"{package}.", f"callstream.{extra}")
    for name in [name for name in sys.modules if name.startswith(prefixes)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'path/to/callstream\[{extra}\]'"):
        importlib.import_module(f"callstream.{extra}")
