"""The output tokens billed for a call that is truncated at `max_tokens`, as the scripted API counts them."""

from anthropic.lib.middleware import BetaAutoResumeMiddleware
from report import format_table
from shop_tools import TOOLS
from workloads import MODEL, PROMPT, Workload

from callstream import Agent
from callstream.testing import Call, ScriptedAPI

_CALL_TOKENS = 20_000
_CHARS_PER_TOKEN = 4


def build_truncation_table() -> str:
    content = "x" * (_CHARS_PER_TOKEN * _CALL_TOKENS - len('{"path": "a.txt", "content": ""}'))
    configurations = {
        "Not truncated (the default `max_tokens`)": (None, []),
        "`max_tokens=4096`, by retry": (4096, []),
        "`max_tokens=4096`, by resumption": (4096, [BetaAutoResumeMiddleware(max_resumes=10)]),
    }
    rows = []
    for title, (max_tokens, middleware) in configurations.items():
        api = ScriptedAPI(Call("write_file", {"path": "a.txt", "content": content}), "Ok.", fragment_chars=400)
        Agent(MODEL, tools=TOOLS, client=api.client(middleware=middleware), max_tokens=max_tokens).run_sync(PROMPT)
        Workload("string", len(content)).verify_calls()
        rows.append([title, str(len(api.requests) - 1), f"{api.output_tokens - 1:,}"])  # Excludes the final answer.
    return format_table([f"A {_CALL_TOKENS:,}-token call", "Requests", "Output tokens billed"], rows)
