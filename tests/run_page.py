"""Run the Python blocks of one Markdown page, in order and in one namespace: `python run_page.py PAGE`.

A block may use `await` at its top level. A block between `<!-- python` and `-->` runs but is not rendered, for setup
and assertions. The default client connects to a scripted API on loopback, which answers "Done." unless a hidden
block has queued other replies with `script(...)`.
"""

import ast
import asyncio
import inspect
import os
import re
import sys
import types
from pathlib import Path

from callstream.testing import ScriptedAPI

CODE_BLOCK_PATTERN = re.compile(r"^(?:```python|<!-- python)\n(.*?)^(?:```|-->)$", re.MULTILINE | re.DOTALL)


def main(page):
    queued_replies = []

    def get_next_reply(request):
        line = queued_replies.pop(0) if queued_replies else "Done."
        return line(request) if callable(line) else line

    api, text = ScriptedAPI(get_next_reply), page.read_text()
    module = sys.modules["page"] = types.ModuleType("page")
    module.script = lambda *lines: queued_replies.extend(lines)
    with api.serve() as url, asyncio.Runner() as runner:
        os.environ |= {"ANTHROPIC_API_KEY": "scripted", "ANTHROPIC_BASE_URL": url, "NO_PROXY": "127.0.0.1"}
        for block in CODE_BLOCK_PATTERN.finditer(text):
            source = "\n" * text.count("\n", 0, block.start(1)) + block[1]  # Preserves line numbers in tracebacks.
            code = compile(source, page, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if inspect.iscoroutine(outcome := eval(code, vars(module))):
                runner.run(outcome)
    assert not queued_replies, f"{len(queued_replies)} scripted replies were never requested"
    assert not api.refusals, api.refusals


if __name__ == "__main__":
    main(Path(sys.argv[1]))
