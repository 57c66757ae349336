"""Run scripts in forks of one process, so that the SDK is imported once instead of once per script.

Each line of stdin is a JSON object with `argv`, `directory` and `output_path`. The script's exit code is written to
stdout. `multiprocessing` is not used, because the scripts must be able to use it as a main program would.
"""

import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path

PRELOADED_MODULES = ["anthropic.resources", "callstream.testing", "jsonschema", "structlog"]


def run_script(argv, directory, output_path):
    os.chdir(directory)
    with open(os.devnull) as empty_input, open(output_path, "w") as output:
        for descriptor, file in enumerate([empty_input, output, output]):
            os.dup2(file.fileno(), descriptor)
    sys.argv, sys.path[0] = argv, str(Path(argv[0]).parent)
    runpy.run_path(argv[0], run_name="__main__")


def main():
    for name in PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each child traverses, and therefore copies, every preloaded object at exit.
    for line in sys.stdin:
        if (process_id := os.fork()) == 0:
            run_script(**json.loads(line))
            return
        print(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]), flush=True)


if __name__ == "__main__":
    main()
