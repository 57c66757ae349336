"""Build the page with npm if its sources have changed."""

import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

PROJECT_DIRECTORY = Path(__file__).resolve().parent
PAGE_DIRECTORY = PROJECT_DIRECTORY / "dist"


def build_page() -> None:
    lock_path = PROJECT_DIRECTORY / "package-lock.json"
    source_paths = [
        path for pattern in ("*.html", "*.json", "*.ts", "src/**") for path in PROJECT_DIRECTORY.glob(pattern)
    ]
    with FileLock(PROJECT_DIRECTORY / ".build.lock"):  # Several servers may start at once.
        if is_outdated(PAGE_DIRECTORY / "index.html", source_paths):
            if is_outdated(PROJECT_DIRECTORY / "node_modules" / ".package-lock.json", [lock_path]):
                run_npm("ci", "--include=dev", "--ignore-scripts", "--no-audit", "--no-fund")
            run_npm("run", "build")


def is_outdated(target_path: Path, source_paths: list[Path]) -> bool:
    return not target_path.exists() or any(path.stat().st_mtime > target_path.stat().st_mtime for path in source_paths)


def run_npm(*arguments: str) -> None:
    if (npm := shutil.which("npm")) is None:
        sys.exit("Building the page requires Node.js 26 or later, but npm is not on PATH. See https://nodejs.org.")
    print(f"Running npm {' '.join(arguments)} ...", file=sys.stderr)
    command = [npm, "--no-update-notifier", *arguments]
    process = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{process.stdout}{process.stderr}npm {arguments[0]} failed with exit code {process.returncode}.")
