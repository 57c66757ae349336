import itertools
import json
from typing import Annotated

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, JsonValue
from support import collect_events, encode_sse, filter_events, get_result_contents, make_agent

from callstream import Tool, events, tool
from callstream.testing import Call, Raw, Thinking

ANY_INPUT_TOOL = Tool.from_schema("show", "", {"type": "object"}, lambda input: "ran")
TEXT = st.text(st.characters(codec="utf-8") | st.sampled_from('"\\\n/😀é'), max_size=6)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXT, inner, max_size=4))
OBJECTS = st.dictionaries(TEXT, VALUES, max_size=4)


def make_reply(*fragments):
    """Return a reply whose calls stream these (block index, fragment) pairs."""
    indexes = sorted({index for index, _ in fragments})
    block = {"type": "tool_use", "name": "show", "input": {}}
    return Raw(
        encode_sse(
            {"type": "message_start", "message": {}},
            *[{"type": "content_block_start", "index": i, "content_block": {**block, "id": f"t{i}"}} for i in indexes],
            *[
                {"type": "content_block_delta", "index": i, "delta": {"type": "input_json_delta", "partial_json": text}}
                for i, text in fragments
            ],
            *[{"type": "content_block_stop", "index": i} for i in indexes],
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
        )
    )


def run_reply(answer, show=ANY_INPUT_TOOL, **api):
    agent, api = make_agent(answer, "Ok.", tools=[show], api=api)
    deltas, _ = anyio.run(collect_events, agent.stream("Go."))
    return filter_events(events.ToolInputDelta, deltas), get_result_contents(api.requests[1])


def collect_deltas(*fragments):
    return run_reply(make_reply(*[(0, fragment) for fragment in fragments]))[0]


def split_text(text, data):
    offsets = sorted(data.draw(st.sets(st.integers(1, len(text)), max_size=25)) | {0, len(text)})
    return [text[a:b] for a, b in itertools.pairwise(offsets)]


def is_same_json(a, b):
    return json.dumps(a) == json.dumps(b)  # Unlike ==, this distinguishes 1 from 1.0 and true.


def is_prefix(part, whole):
    if type(part) is not type(whole):
        return False
    if isinstance(part, str):
        return whole.startswith(part)
    if isinstance(part, dict):
        return list(part) == list(whole)[: len(part)] and is_prefix(list(part.values()), list(whole.values()))
    if isinstance(part, list) and part:
        last = len(part) - 1
        return last < len(whole) and is_same_json(part[:last], whole[:last]) and is_prefix(part[last], whole[last])
    return part == [] or part == whole


def iterate_paths(value, path=()):
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from iterate_paths(item, (*path, key))


def apply_change(root, change):
    """Apply the JSON form of a change, as a UI would."""
    if "value" in change:
        *parents, key = change["path"]
        for step in parents:
            root = root[step]
        if isinstance(root, list) and key == len(root):
            root.append(None)
        root[key] = root[key] + change["value"] if change["kind"] == "append" else change["value"]


@settings(max_examples=200)
@given(OBJECTS, st.booleans(), st.sampled_from([None, 1]), st.data())
def test_snapshots_grow_to_the_final_value_under_any_split(value, ascii_only, indent, data):
    text = json.dumps(value, ensure_ascii=ascii_only, indent=indent)
    deltas = collect_deltas(*split_text(text, data))
    final = dict(iterate_paths(json.loads(text)))
    snapshots = {n: deltas[n].snapshot for n in data.draw(st.permutations(range(len(deltas))))}  # Read in any order.

    rebuilt, previous_snapshot, finished = {}, {}, set()
    for index, event in enumerate(deltas):
        snapshot = snapshots[index]
        assert is_prefix(previous_snapshot, snapshot) and is_prefix(snapshot, final[()])
        assert is_same_json(event.snapshot, snapshot)
        for change in json.loads(event.to_json())["changes"]:
            apply_change(rebuilt, change)
        assert is_same_json(rebuilt, snapshot)
        assert all(
            is_same_json(change.value, final[change.path]) for change in event.changes if change.kind == "finish"
        )
        finished |= {change.path for change in event.changes if change.kind == "finish"}
        assert {path for path in final if event.is_finished(*path)} == finished
        assert all(is_same_json(dict(iterate_paths(snapshot))[path], final[path]) for path in finished)
        previous_snapshot = snapshot
    assert is_same_json(previous_snapshot, final[()]) and finished == set(final)


@settings(max_examples=300)
@given(OBJECTS, st.data())
def test_mutated_input_never_raises_and_runs_only_if_valid(value, data):
    text = list(json.dumps(value))
    for _ in range(data.draw(st.integers(1, 3))):
        offset = data.draw(st.integers(0, len(text) - 1))
        text[offset] = data.draw(
            st.sampled_from([*'{}[]",:\\ -.e0tu\n', "\\ud83d", "1e999", '"a":1,"a":2', text[offset] * 2])
        )
    text = "".join(text)
    deltas, (result,) = run_reply(make_reply(*[(0, fragment) for fragment in split_text(text, data)]))

    previous_snapshot = {}
    for event in deltas:
        assert is_prefix(previous_snapshot, event.snapshot) and event.to_json()
        previous_snapshot = event.snapshot
    assert (
        is_same_json(previous_snapshot, json.loads(text)) if result == "ran" else "not complete, valid JSON" in result
    )


@pytest.mark.parametrize(
    ("fragments", "snapshots"),
    [
        (['{"q', '": "', "sol", 'ar"}'], [{}, {"q": ""}, {"q": "sol"}, {"q": "solar"}]),
        (['{"n": 12', "00", "}"], [{}, {}, {"n": 1200}]),
        (['{"a": [tr', "ue, {"], [{"a": []}, {"a": [True, {}]}]),
        (['{"s": "a\\', "ud83d", "\\ude00"], [{"s": "a"}, {"s": "a"}, {"s": "a😀"}]),
        (['{"a": "x", ', "oops", '"b": 1}'], [{"a": "x"}] * 3),
        (["[1]"], [{}]),
    ],
)
def test_snapshot_omits_incomplete_tokens_and_stops_at_invalid_json(fragments, snapshots):
    deltas = collect_deltas(*fragments)
    assert [event.snapshot for event in deltas] == snapshots
    assert [(event.call_id, event.name, event.fragment) for event in deltas] == [("t0", "show", f) for f in fragments]


def test_is_finished_is_false_for_open_and_missing_values():
    first, last = collect_deltas('{"a": "x', "", '"}')
    assert (first.is_finished("a"), last.is_finished("a"), last.is_finished("b")) == (False, True, False)
    assert not last.is_finished("a", 0)


def test_blocks_that_interleave_have_their_own_previews():
    deltas, results = run_reply(make_reply((0, '{"a": "x'), (1, '{"b": "y'), (0, 'x"}'), (1, 'y"}')))
    assert [event.snapshot for event in deltas] == [{"a": "x"}, {"b": "y"}, {"a": "xx"}, {"b": "yy"}]
    assert results == ["ran", "ran"]


def test_nesting_has_a_limit():
    deltas, (result,) = run_reply(make_reply((0, '{"a":' + "[" * 150 + "]" * 150 + "}")))
    assert json.dumps(deltas[0].snapshot).count("[") == 100
    assert "deeper than 100" in result


class Row(BaseModel):
    n: int = Field(ge=0)


def test_finished_parts_have_their_declared_types():
    @tool(eager_input_streaming=True)
    def show(head: Annotated[Row, Field(alias="first")], rows: Annotated[list[Row] | None, Field(min_length=3)] = None):
        pass

    input = {"first": {"n": 0}, "rows": [{"n": 1}, {"n": -1}, {"n": 3}]}
    deltas, _ = run_reply(Call("show", input), show, fragment_chars=1)

    def get_distinct_values(read):
        values = [read(event) for event in deltas]
        return [value for n, value in enumerate(values) if n == 0 or value != values[n - 1]]

    assert get_distinct_values(lambda event: event.finished("first")) == [None, Row(n=0)]
    assert get_distinct_values(lambda event: event.finished_items("rows", 1)) == [[], [None], [None, Row(n=3)]]
    assert deltas[-1].finished_items("rows")[0] == Row(n=1)
    assert (
        get_distinct_values(lambda event: event.finished("rows"))
        == get_distinct_values(lambda event: event.finished("other"))
        == [None]
    )


def collect_output_deltas(reply, output, fragment_chars=1):
    agent, _ = make_agent(reply, output=output, api={"fragment_chars": fragment_chars})
    received_events, result = anyio.run(collect_events, agent.stream("Go."))
    assert "".join(event.text for event in filter_events(events.TextDelta, received_events)).endswith(result.text)
    return filter_events(events.OutputDelta, received_events)


@settings(max_examples=60)
@given(
    VALUES, st.sampled_from(["{}", " {}\n", "```json\n{}\n```", "Here: " * 20 + "\n~~~\n{}\n~~~"]), st.integers(1, 9)
)
def test_output_snapshots_grow_to_the_answer_for_any_root_type(value, template, fragment_chars):
    deltas = collect_output_deltas(template.format(json.dumps(value)), JsonValue, fragment_chars)
    rebuilt = {"root": None}
    for delta in deltas:
        for change in json.loads(delta.to_json())["changes"]:
            apply_change(rebuilt, change | {"path": ["root", *change["path"]]})
        assert is_same_json(rebuilt["root"], delta.snapshot)
        assert delta.snapshot is None or is_prefix(delta.snapshot, value)
    assert is_same_json(deltas[-1].snapshot, value) and deltas[-1].is_finished()


class Table(BaseModel):
    rows: list[Row]


def test_output_preview_has_typed_parts_and_skips_earlier_prose():
    deltas = collect_output_deltas(["Let me count.", Thinking("Hm."), '{"rows": [{"n": 1}', ', {"n": 2}]}'], Table, 100)
    assert [delta.finished_items("rows") for delta in deltas] == [[Row(n=1)], [Row(n=1), Row(n=2)]]
    assert [(delta.index, delta.is_finished()) for delta in deltas] == [(2, False), (3, True)]


def test_agent_without_an_output_type_emits_no_output_delta():
    received_events, _ = anyio.run(collect_events, make_agent('{"n": 1}')[0].stream("Go."))
    assert not filter_events(events.OutputDelta, received_events)
