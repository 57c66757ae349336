"""Run a task in this project's virtual environment, which is created on first use. Requires only Python 3.15.

python3 tools/dev.py example NAME [--live]
python3 tools/dev.py test [pytest arguments]    (in parallel; -n0 uses one process)
python3 tools/dev.py lint
python3 tools/dev.py bench [arguments]
python3 tools/dev.py python [arguments]
"""

import os
import signal
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYPROJECT_TEXT = (ROOT / "pyproject.toml").read_text()
ALL_EXTRAS = list(tomllib.loads(PYPROJECT_TEXT)["project"]["optional-dependencies"])
LINT_COMMANDS = ["ruff check .", "ruff format --check .", "mypy", "lint-imports --no-cache"]


def prepare_environment(name: str, extras: list[str], groups: list[str]) -> Path:
    """Install the checkout with `extras` and dependency `groups` into the venv `name`, and return its bin directory."""
    venv_directory = ROOT / name
    bin_directory = venv_directory / ("Scripts" if os.name == "nt" else "bin")
    stamp_path = venv_directory / "-".join(["installed", *groups])
    if stamp_path.exists() and stamp_path.read_text() == PYPROJECT_TEXT:
        return bin_directory

    print(f"Installing into {venv_directory} ...", file=sys.stderr)
    python = bin_directory / "python"
    if not any(bin_directory.glob("uv*")):
        venv.create(venv_directory, with_pip=True, symlinks=os.name != "nt")
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "uv"], check=True)
    requirement = f".[{','.join(extras)}]" if extras else "."
    options = ["--quiet", "--python", python, "--editable", requirement, *[f"--group={group}" for group in groups]]
    subprocess.run([bin_directory / "uv", "pip", "install", *options], cwd=ROOT, check=True)
    stamp_path.write_text(PYPROJECT_TEXT)
    return bin_directory


def find_example(name: str) -> Path:
    """Resolve `name`, a path relative to examples/ in which `.py` and `/app.py` are optional."""
    examples_directory, scripts = ROOT / "examples", {}
    for directory, subdirectories, file_names in examples_directory.walk():
        subdirectories[:] = [child for child in subdirectories if child != "node_modules" and child[0] != "."]
        file_names = ["app.py"] if "app.py" in file_names else file_names  # The other files are its modules.
        for path in [directory / file_name for file_name in file_names if file_name.endswith(".py")]:
            scripts[normalize_example_name(path.relative_to(examples_directory).as_posix())] = path
    if script := scripts.get(normalize_example_name(name)):
        return script
    prefix = f"Unknown example {name!r}. " if name else ""
    sys.exit(f"{prefix}Available examples: {', '.join(sorted(scripts))}")


def normalize_example_name(name: str) -> str:
    return name.removesuffix(".py").removesuffix("/app")


def prepare_commands(task: str, arguments: list[str]) -> list[list[str | Path]]:
    """Prepare the environment for `task`, and return the commands to run in it."""

    def prepare_test_python() -> Path:
        return prepare_environment(".venv", ALL_EXTRAS, ["test"]) / "python"

    match task:
        case "example":
            script = find_example(arguments[0] if arguments else "")
            is_core_only = script.stem == "quickstart"
            python = prepare_environment(".venv", [], []) / "python" if is_core_only else prepare_test_python()
            return [[python, script, *arguments[1:]]]
        case "test":
            worker_count = min((os.process_cpu_count() or 1) + 1, 8)  # One more than the cores: some tests mostly wait.
            return [
                [
                    prepare_test_python(),
                    "-m",
                    "pytest",
                    f"--numprocesses={worker_count}",
                    "--dist=worksteal",
                    *arguments,
                ]
            ]
        case "python":
            return [[prepare_test_python(), *arguments]]
        case "lint":
            bin_directory = prepare_environment(".venv", ALL_EXTRAS, ["test", "lint"])
            return [[bin_directory / program, *options] for program, *options in map(str.split, LINT_COMMANDS)]
        case "bench":
            # A separate environment: the compared libraries' requirements conflict with the mcp extra.
            python = prepare_environment(".venv-bench", ["console", "postgres", "ui"], ["bench"]) / "python"
            return [[python, ROOT / "tools" / "bench", *arguments]]
    sys.exit(__doc__)


def main() -> int:
    if sys.version_info < (3, 15):  # noqa: UP036  This script runs before any installer checks requires-python.
        sys.exit(f"callstream requires Python 3.15 or later, but {sys.executable} is {sys.version.split()[0]}.")
    # uv installs no bytecode, so without a cache every process and subprocess would recompile its dependencies.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for command in prepare_commands(sys.argv[1] if sys.argv[1:] else "", sys.argv[2:]):
        with subprocess.Popen(command, cwd=ROOT) as process:
            # The child receives SIGINT too. Ignore it here, so that a server has time to shut down.
            signal.signal(signal.SIGINT, lambda *_: None)
        if process.returncode:
            return process.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main())
