"""Prompt in the terminal for a decision on each pending call of a paused run."""

from json import dumps
from typing import Any

from rich.console import Console
from rich.text import Text

from .._json import Json, parse_json
from .._values import Approve, Decision, Deny, PendingCall, Result, ToolResult
from ._text import Lines, escape_text, wrap_line

_GUTTER = "  | "
_APPROVAL_PROMPT = "Run it? [y]es, [n]o, [e]dit, or a reason to deny: "
_EDIT_PROMPT = "Arguments to change, as a JSON object: "
_RESULT_PROMPT = "Result (/error TEXT to report a failure, empty to deny): "
_DENIAL_REASON = "The user said no."
_END_OF_INPUT_REASON = "Nobody was there to approve it."


def ask(result: Result[Any], *, console: Console | None = None) -> dict[str, Decision]:
    """Show each pending call in full, and return the `decisions` for `resume`. It blocks while it reads standard input.

    Only `y` or `yes` approves, also after an edit. An empty answer and the end of the input deny.
    """
    console = console or Console()
    decisions: dict[str, Decision] = {}
    for number, call in enumerate(result.pending, 1):
        label, read_decision = (
            ("Approval", _read_approval) if call.kind == "approval" else ("External call", _read_result)
        )
        origin = " (from a child agent)" if call.parent_call_ids else ""
        heading = f"{label} {number} of {len(result.pending)}: "
        _print_arguments(
            console, Text.assemble((heading, "magenta"), (escape_text(call.name), "bold"), origin), call.arguments
        )
        try:
            decisions[call.id] = read_decision(console, call)
        except EOFError:
            console.line()
            decisions[call.id] = Deny(_END_OF_INPUT_REASON)
    return decisions


def _read_approval(console: Console, call: PendingCall) -> Decision:
    changes: Json = {}
    while (answer := _read_line(console, _APPROVAL_PROMPT)).lower() in ("e", "edit"):
        changes |= _read_changes(console)
        _print_arguments(console, Text("With your changes:", "magenta"), call.arguments | changes)
    if answer.lower() in ("y", "yes"):
        # The base is `input`, because `arguments` has masked secrets and has already passed through validators.
        return Approve(input=call.input | changes) if changes else Approve()
    return Deny(_DENIAL_REASON if answer.lower() in ("", "n", "no") else answer)


def _read_changes(console: Console) -> Json:
    """Prompt until the answer is a JSON object or empty."""
    while answer := _read_line(console, _EDIT_PROMPT):
        try:
            if isinstance(changes := parse_json(answer), dict):
                return changes
            message = 'Expected a JSON object, such as {"count": 2}.'
        except ValueError as error:
            message = f"Invalid JSON: {error}."
        console.print(Text(escape_text(message), "red"))
    return {}


def _read_result(console: Console, call: PendingCall) -> Decision:
    answer = _read_line(console, _RESULT_PROMPT)
    command, _, message = answer.partition(" ")
    if command == "/error":
        return ToolResult(message.strip() or "The call failed.", is_error=True)
    return ToolResult(answer) if answer else Deny(_DENIAL_REASON)


def _read_line(console: Console, prompt: str) -> str:
    return console.input(Text(prompt, "bold")).strip()


def _print_arguments(console: Console, title: Text, arguments: Json) -> None:
    # JSON doubles each backslash in a value, so it cannot be mistaken for an escape from `escape_text`.
    lines = dumps(arguments, indent=2, ensure_ascii=False).split("\n")
    pieces = [piece for line in lines for piece in wrap_line(escape_text(line), console.width - len(_GUTTER))]
    console.print(Lines([Text(), title, *(Text(_GUTTER + piece) for piece in pieces)]), crop=False)
