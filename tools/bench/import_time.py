"""The CPU time of `import callstream`, from compiled bytecode."""

import os
import statistics
import subprocess
import sys
import tempfile

from report import format_duration, format_table

_PROGRAM = """
import time
start_time = time.process_time()
import anthropic
sdk_time = time.process_time()
import callstream
print(sdk_time - start_time, time.process_time() - sdk_time)
"""


def build_import_table(*, is_quick: bool = False) -> str:
    # A separate bytecode cache excludes compilation, even if the installation has no bytecode or is read-only.
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache_directory, "PYTHONDONTWRITEBYTECODE": ""}
        command = [sys.executable, "-c", _PROGRAM]
        _, *outputs = [subprocess.check_output(command, env=environment) for _ in range(2 if is_quick else 8)]
    medians = map(statistics.median, zip(*(map(float, output.split()) for output in outputs), strict=True))
    titles = ["`import anthropic`", "`import callstream`, after that"]
    return format_table(["Statement", "CPU"], zip(titles, map(format_duration, medians), strict=True))
