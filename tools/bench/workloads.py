"""The scripted model's replies, their stream events, and the verification of a run against them."""

import functools
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from shop_tools import executed_markers

MODEL = "claude-opus-4-8"
MAX_TOKENS = 16_000
SYSTEM = "You run a shop's help desk."
CHILD_SYSTEM = "You handle one delegated task."
PROMPT = "Process the open orders."
ANSWER = "All of the open orders have been looked at, and each now has the right status. " * 2


@dataclass(frozen=True)
class Call:
    name: str
    input: dict[str, Any]
    markers: list[object]
    """What executing this call appends to `executed_markers`."""


type Reply = list[str | Call]


class StreamSummary(NamedTuple):
    """What the reader of one run received."""

    text: str
    input_char_count: int | None
    """None if the runner does not stream tool input."""


def make_small_call(index: int) -> Call:
    reference = f"order-{index:05}-north-warehouse"
    name, input = [
        ("find_order", {"reference": reference, "include_items": True}),
        ("search_catalogue", {"query": reference, "limit": 5}),
        ("set_status", {"reference": reference, "status": "shipped"}),
    ][index % 3]
    return Call(name, input, [reference])


def make_turns(turn_count: int) -> list[Reply]:
    text = "I will look at the next order and bring its status up to date."
    return [[text, *map(make_small_call, range(3 * turn, 3 * turn + 3))] for turn in range(turn_count)]


def make_parallel_calls(call_count: int) -> list[Reply]:
    return [[*map(make_small_call, range(call_count))]]


def make_string_call(char_count: int) -> list[Reply]:
    line = '    print("Order", number, "is ready to be shipped to the customer")\n'
    content = (line * (char_count // len(line) + 1))[:char_count]
    return [[Call("write_file", {"path": "ship.py", "content": content}, [char_count])]]


def make_rows_call(row_count: int) -> list[Reply]:
    rows = [{"id": n % 1000, "name": f"n{n % 97}", "at": {"x": n % 7, "y": n % 11}} for n in range(row_count)]
    return [[Call("save_rows", {"rows": rows}, [row_count])]]


def make_slow_calls(call_count: int) -> list[Reply]:
    """Slowest first. With the slowest call last, starting the others early would not shorten the run."""
    inputs = [
        {"title": f"Sales by region for quarter {index}", "seconds": round(1 - index / call_count, 2)}
        for index in range(call_count)
    ]
    return [[Call("fetch_report", input, [input["title"]]) for input in inputs]]


def make_delegations(turn_count: int) -> list[Reply]:
    return [[Call("delegate_task", {"task": PROMPT}, CHILD_WORKLOAD.list_markers())] for _ in range(turn_count)]


_SCRIPTS: dict[str, Callable[[int], list[Reply]]] = {
    "turns": make_turns,
    "compaction": make_turns,  # For this script, the server reports each request's size and answers summary requests.
    "calls": make_parallel_calls,
    "string": make_string_call,
    "rows": make_rows_call,
    "slow": make_slow_calls,
    "delegations": make_delegations,
}


@functools.cache
def _build_replies(script: str, size: int) -> list[Reply]:
    return [*_SCRIPTS[script](size), [ANSWER]]


@dataclass(frozen=True)
class Workload:
    script: str
    size: int
    event_interval: float = 0.0
    """Seconds between the server's events."""
    fragment_chars: int = 12
    concurrency: int = 1

    @property
    def replies(self) -> list[Reply]:
        return _build_replies(self.script, self.size)

    @property
    def url_path(self) -> str:
        """The base URL's path, from which the server reconstructs the workload."""
        return f"/{self.script}/{self.size}/{self.event_interval}/{self.fragment_chars}"

    @classmethod
    def parse_url_path(cls, path: str) -> Self:
        _, script, size, event_interval, fragment_chars, *_ = path.split("/")
        return cls(script, int(size), float(event_interval), int(fragment_chars))

    def list_markers(self) -> list[object]:
        return [marker for reply in self.replies for call in list_calls(reply) for marker in call.markers]

    def verify_calls(self, run_count: int = 1) -> None:
        """Raise unless, since the last verification, each call of the script was executed once per run."""
        actual, expected = Counter(executed_markers), Counter(map(str, self.list_markers() * run_count))
        executed_markers.clear()
        if actual != expected:
            raise RuntimeError(f"The {actual.total()} executed calls differ from the {expected.total()} expected.")

    def verify_stream(self, summary: StreamSummary) -> None:
        """Raise unless the reader received the answer, and as many characters of tool input as the script has."""
        if not summary.text.strip().endswith(ANSWER.strip()):
            raise RuntimeError(f"The streamed text ends with {summary.text[-40:]!r}, expected {ANSWER[-40:]!r}.")
        expected = sum(len(json.dumps(call.input)) for reply in self.replies for call in list_calls(reply))
        if summary.input_char_count not in (None, expected):
            raise RuntimeError(f"The reader received {summary.input_char_count} input characters, expected {expected}.")


CHILD_WORKLOAD = Workload("turns", 1)


def list_calls(reply: Reply) -> list[Call]:
    return [part for part in reply if isinstance(part, Call)]


def format_call_id(turn: int, index: int) -> str:
    return f"toolu_{turn:012}{index:012}"


def build_events(turn: int, reply: Reply, fragment_chars: int, input_tokens: int = 900) -> list[dict[str, Any]]:
    usage = {"input_tokens": input_tokens, "output_tokens": 1}
    message = {"id": f"msg_{turn:024}", "type": "message", "role": "assistant", "model": MODEL, "content": []}
    message |= {"stop_reason": None, "stop_sequence": None, "usage": usage}
    events: list[dict[str, Any]] = [{"type": "message_start", "message": message}]
    for index, part in enumerate(reply):
        if isinstance(part, Call):
            block = {"type": "tool_use", "id": format_call_id(turn, index), "name": part.name, "input": {}}
            delta_type, key, text = "input_json_delta", "partial_json", json.dumps(part.input)
        else:
            block, delta_type, key, text = {"type": "text", "text": ""}, "text_delta", "text", part
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        for offset in range(0, len(text), fragment_chars):
            delta = {"type": delta_type, key: text[offset : offset + fragment_chars]}
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    stop = {"stop_reason": "tool_use" if list_calls(reply) else "end_turn", "stop_sequence": None}
    return [*events, {"type": "message_delta", "delta": stop, "usage": {"output_tokens": 90}}, {"type": "message_stop"}]


def compute_critical_path(workload: Workload) -> float:
    """Return the run's seconds if each call started when its block closed, and nothing else took any time."""
    total_seconds = 0.0
    for turn, reply in enumerate(workload.replies):
        events = build_events(turn, reply, workload.fragment_chars)
        stop_indexes = [index for index, event in enumerate(events) if event["type"] == "content_block_stop"]
        end_times = [
            index * workload.event_interval + part.input.get("seconds", 0)
            for index, part in zip(stop_indexes, reply, strict=True)
            if isinstance(part, Call)
        ]
        total_seconds += max([(len(events) - 1) * workload.event_interval, *end_times])
    return total_seconds
