"""`RequestMessages`, driven directly. `refusal` decides whether the API would accept the output."""

import copy
import json
import random
import re
import typing

import pytest
from anthropic.types import beta
from anthropic.types.beta import beta_tool_result_block_param

from callstream._state.block_repair import BLOCK_KEYS, is_nullable
from callstream._state.repair import MESSAGE_KEYS, RequestMessages
from callstream.testing import refusal

TOOLS = [{"name": "lookup", "input_schema": {"type": "object"}}, {"type": "wait_20261101", "name": "wait"}]
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/chart.png"}}
SERVER_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tides"}}
SERVER_RESULT = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", "title": "Tide table", "url": "u", "encrypted_content": "CIPHER"}],
}
CALLER = {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}


def make_text(text, **extra):
    return {"type": "text", "text": text, **extra}


def make_message(role, blocks, extra):
    return {"role": role, "content": [make_text(b) if isinstance(b, str) else b for b in blocks], **extra}


def make_user(*blocks, **extra):
    return make_message("user", blocks, extra)


def make_assistant(*blocks, **extra):
    return make_message("assistant", blocks, extra)


def make_system(*blocks, **extra):
    return make_message("system", blocks, extra)


def make_call(call_id="toolu_1", **extra):
    return {"type": "tool_use", "id": call_id, "name": "lookup", "input": {}, **extra}


def make_result(call_id="toolu_1", content="Found.", **extra):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **extra}


def make_citable(block_type, enabled):
    if block_type == "document":
        block = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Terms."}}
    else:
        block = {"type": "search_result", "source": "s", "title": "t", "content": [make_text("Terms.")]}
    return {**block, "citations": {"enabled": True}} if enabled else block


def make_tool_change(block_type, name, reference_type="tool_reference"):
    return {"type": block_type, "tool": {"type": reference_type, "name": name}}


def build_request_messages(history):
    request_messages = RequestMessages()
    for message in history:
        request_messages.add(message)
    return request_messages


def get_refusal(messages):
    return refusal({"model": "claude-opus-4-8", "messages": messages, "tools": TOOLS}, continuing=True)


def repair_history(*history):
    original = copy.deepcopy(history)
    messages = build_request_messages(history).get_messages()
    assert history == original
    assert get_refusal(messages) is None
    return messages


def find_blocks(messages, block_type):
    blocks = [block for item in messages if isinstance(item.get("content"), list) for block in item["content"]]
    nested = find_blocks(blocks, block_type) if blocks else []
    return [block for block in blocks if block["type"] == block_type] + nested


def get_roles(messages):
    return "".join(message["role"][0] for message in messages)


def assert_identical(actual, expected):
    assert [id(message) for message in actual] == [id(message) for message in expected]


VALID_HISTORY = [
    {"role": "user", "content": "Check the tides."},
    make_system(make_tool_change("tool_addition", "lookup")),
    make_assistant(SERVER_CALL, SERVER_RESULT, "Checking.", make_call("toolu_1"), "More.", make_call("toolu_2")),
    make_user(make_result("toolu_2", "Started.", status="running")),
    make_user(make_result("toolu_1"), make_text("Hurry.", cache_control=None)),
    make_assistant({"type": "future_block", "anything": None}),
    make_assistant("Waiting."),
    make_user(make_result("toolu_2", [make_text("High at six."), IMAGE], status="completed")),
    make_system("Be brief.", clear_at="never"),
    make_assistant({**SERVER_CALL, "name": "code_execution"}, make_call("toolu_3", caller=CALLER)),
    make_user(make_result("toolu_3")),
    make_assistant({**SERVER_RESULT, "type": "code_execution_tool_result"}, "At six."),
    make_user("Thanks."),
]


def test_valid_history_is_returned_as_the_same_objects():
    assert_identical(repair_history(*VALID_HISTORY), VALID_HISTORY)


@pytest.mark.parametrize("fields", [{}, {"content": []}])
def test_effort_only_system_message_is_kept(fields):
    history = [make_user("Go."), {"role": "system", "output_config": {"effort": "low"}, **fields}]
    assert_identical(build_request_messages(history).get_messages(), history)


def test_calls_of_final_assistant_message_stay_unanswered():
    history = [make_user("Go."), make_assistant(make_call())]
    assert_identical(build_request_messages(history).get_messages(), history)


def test_unanswered_call_gets_error_result_with_its_toolset_name():
    calls = make_assistant(make_call("toolu_1"), make_call("toolu_2", toolset_name="browser"))
    messages = repair_history(make_user("Go."), calls, make_user("Stop.", make_result("toolu_1")))
    answered, missing, text = messages[2]["content"]
    assert (answered, text) == (make_result("toolu_1"), make_text("Stop."))
    assert (missing["tool_use_id"], missing["is_error"], missing["toolset_name"]) == ("toolu_2", True, "browser")


def test_result_in_later_user_message_moves_before_text():
    messages = repair_history(make_user("Go."), make_assistant(make_call()), make_user("Hi."), make_user(make_result()))
    assert messages[2:] == [make_user(make_result(), "Hi.")]


@pytest.mark.parametrize(("fields", "status"), [({"is_error": True}, "failed"), ({"status": "completed"}, "completed")])
def test_orphan_result_keeps_id_status_and_content(fields, status):
    [message] = repair_history(make_user(make_result("toolu_9", [make_text("Chart:"), IMAGE], **fields)))
    assert f"toolu_9, status: {status}" in message["content"][0]["text"]
    assert message["content"][1:3] == [make_text("Chart:"), IMAGE]


def test_duplicate_result_becomes_text():
    results = make_user(make_result(content="First."), make_result(content="Second."))
    messages = repair_history(make_user("Go."), make_assistant(make_call()), results)
    assert find_blocks(messages, "tool_result") == [make_result(content="First.")]
    assert make_text("Second.") in messages[2]["content"]


def test_final_result_supersedes_running_result_of_same_turn():
    running, completed = make_result(status="running"), make_result(status="completed")
    messages = repair_history(make_user("Go."), make_assistant(make_call()), make_user(running), make_user(completed))
    assert messages[2:] == [make_user(completed)]


def test_history_that_starts_with_assistant_gets_user_message_unless_compacted():
    assert get_roles(repair_history(make_assistant("Hello."), make_user("Hi."))) == "uau"
    assert get_roles(repair_history(make_assistant({"type": "compaction", "content": "S"}), make_user("Hi."))) == "au"


def test_orphan_server_result_becomes_text_without_ciphertext():
    messages = repair_history(make_assistant(make_call(caller=CALLER)), make_user(make_result()), *VALID_HISTORY[-2:])
    assert find_blocks(messages, "tool_use") == [make_call()]
    assert "Tide table" in messages[3]["content"][0]["text"]
    assert "CIPHER" not in json.dumps(messages)


def test_abandoned_server_call_becomes_text():
    reply = make_assistant(SERVER_CALL, make_call(caller=CALLER))
    messages = repair_history(make_user("Go."), reply, make_user(make_result(), "Never mind."))
    assert "tides" in messages[1]["content"][0]["text"]
    assert messages[1]["content"][1] == make_call()


def test_abandoning_server_call_keeps_completed_call_with_same_id():
    history = [make_user("Go."), make_assistant(SERVER_CALL, make_call()), make_user(make_result())]
    messages = repair_history(*history, make_assistant(SERVER_RESULT, SERVER_CALL), make_user("Stop."))
    assert_identical(messages[:3], history)
    assert [block["type"] for block in messages[3]["content"]] == ["web_search_tool_result", "text"]


def test_foreign_and_repeated_ids_are_rewritten_in_call_and_result():
    history = [make_user("Go.")]
    for turn, call_ids in enumerate([["a|b", "a.b"], ["a_b", "a_b_1", ""], ["x", "x"], ["x"]]):
        labels = [f"{turn}.{index}" for index in range(len(call_ids))]
        history.append(make_assistant(*[make_call(i, input={"n": n}) for i, n in zip(call_ids, labels, strict=True)]))
        history.append(make_user(*map(make_result, call_ids, labels, strict=True)))
    messages = repair_history(*history)
    labels_by_id = {call["id"]: call["input"]["n"] for call in find_blocks(messages, "tool_use")}
    assert len(labels_by_id) == 8
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) for call_id in labels_by_id)
    assert {block["tool_use_id"]: block["content"] for block in find_blocks(messages, "tool_result")} == labels_by_id


def test_late_result_reaches_background_call_whose_id_was_reused():
    messages = repair_history(
        make_user("Go."),
        make_assistant(make_call("a|b")),
        make_user(make_result("a|b", status="running")),
        make_assistant(make_call("a|b")),
        make_user(make_result("a|b", "Late.", status="completed"), make_result("a|b", "Direct.")),
    )
    assert messages[4] == make_user(make_result("a_b", "Late.", status="completed"), make_result("a_b_1", "Direct."))


def test_extra_keys_invalid_nulls_and_empty_text_are_removed():
    citation = {"type": "char_location", "cited_text": "x"}
    messages = repair_history(
        make_user("", make_text("Go.", citations=[citation]), timestamp=1),
        make_assistant(" "),
        make_assistant(
            make_text("Yes.", parsed_output=1, citations=[{**citation, "file_id": None}]),
            make_call(index=1, caller=None),
            id="msg_1",
        ),
        make_user(make_result(content=[make_text(""), make_text("Found.", index=0)], is_error=None)),
    )
    assert messages == [
        make_user("Go."),
        make_assistant(make_text("Yes.", citations=[citation]), make_call()),
        make_user(make_result(content=[make_text("Found.")])),
    ]


@pytest.mark.parametrize("fields", [{"is_error": True}, {"status": "failed"}, {"status": "failed", "is_error": True}])
@pytest.mark.parametrize("content", ["", " ", [], None, [IMAGE], [make_text("Broken."), IMAGE]])
def test_error_result_becomes_nonempty_text_and_keeps_its_media(fields, content):
    failure = make_user(make_result("toolu_1", content, **fields), make_result("toolu_2"))
    messages = repair_history(make_user("Go."), make_assistant(make_call(), make_call("toolu_2")), failure)
    result = messages[2]["content"][0]
    assert result.get("is_error") or result["status"] == "failed"
    assert result["content"][0]["text"].strip()
    assert find_blocks(messages, "image") == find_blocks([failure], "image")


@pytest.mark.parametrize("split_index", [2, 3])
def test_text_after_foreign_call_moves_before_it(split_index):
    blocks = ["One.", make_call("call_1"), "Two."]
    replies = [make_assistant(*blocks[:split_index]), make_assistant(*blocks[split_index:])]
    messages = repair_history(make_user("Go."), *replies, make_user(make_result("call_1")))
    assert messages[1] == make_assistant("One.", "Two.", make_call("call_1"))


@pytest.mark.parametrize(
    ("history", "expected_roles"),
    [
        ([make_system("Be brief."), make_user("Go.")], "us"),
        ([make_user("Go."), make_system("Be brief."), make_user("Now.")], "uus"),
        ([make_user("Go."), make_assistant(make_call()), make_system("Be brief."), make_user(make_result())], "uaus"),
        ([make_user("Go."), make_assistant(make_call()), make_system("Be brief.")], "uaus"),
        ([make_system("Be brief."), make_assistant("Hello."), make_user("Hi.")], "usau"),
    ],
)
def test_system_message_moves_to_end_of_user_turn(history, expected_roles):
    messages = repair_history(*history)
    assert get_roles(messages) == expected_roles
    assert make_system("Be brief.") in messages


@pytest.mark.parametrize("block_type", ["document", "search_result"])
@pytest.mark.parametrize("first", [[True], [False], [False, True]])
def test_first_message_with_citable_block_fixes_citation_setting(block_type, first):
    expected = any(first)
    history = [
        make_user(*[make_citable(block_type, enabled) for enabled in first]),
        make_assistant(make_call()),
        make_user(make_result(content=[make_citable(block_type, not expected)])),
    ]
    blocks = find_blocks(repair_history(*history), block_type)
    assert blocks == [make_citable(block_type, expected)] * (len(first) + 1)
    assert build_request_messages(history).has_citations is expected


def test_documents_and_search_results_have_separate_citation_settings():
    message = make_user(make_citable("document", False), make_citable("search_result", True))
    assert_identical(repair_history(message), [message])


def test_removed_tool_names_follow_removals_additions_and_compaction():
    removals = [make_tool_change("tool_removal", name) for name in "abc"]
    remote_removal = make_tool_change("tool_removal", "remote", "mcp_tool_reference")
    request_messages = build_request_messages([make_user("Go."), make_system(*removals, remote_removal)])
    assert request_messages.removed_tool_names == {"a", "b", "c"}
    inline_addition = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "b"}}}
    remote_addition = make_tool_change("tool_addition", "c", "mcp_tool_reference")
    request_messages.add(make_system(make_tool_change("tool_addition", "a"), inline_addition, remote_addition))
    assert request_messages.removed_tool_names == {"c"}
    request_messages.add(make_assistant({"type": "compaction", "content": "S", "tool_changes": removals[:1]}))
    assert request_messages.removed_tool_names == {"a"}


def test_repaired_messages_keep_their_identity_as_the_history_grows():
    request_messages, previous = RequestMessages(), []
    for message in [make_assistant(make_call("a|b")), make_user("Stop."), make_user("Now."), make_assistant("OK.")] * 2:
        request_messages.add(message)
        current = request_messages.get_messages()
        assert_identical(current[: len(previous)], previous)
        previous = list(current)
        current.clear()


def damage_history(rng):
    history = copy.deepcopy(VALID_HISTORY + VALID_HISTORY)[rng.randrange(14) : rng.randrange(14, 27)]
    for _ in range(rng.randrange(8)):
        message = history[index := rng.randrange(len(history))]
        blocks = message["content"] if isinstance(message["content"], list) else []
        match rng.randrange(8):
            case 0 if len(history) > 1:
                del history[index]
            case 1:
                history.insert(rng.randrange(len(history)), copy.deepcopy(message))
            case 2:
                rng.shuffle(blocks)
            case 3 if blocks:
                del blocks[rng.randrange(len(blocks))]
            case 4:
                blocks.insert(rng.randint(0, len(blocks)), make_text(rng.choice(["", " ", "Note."]), index=0))
            case 5:
                history = json.loads(json.dumps(history).replace(f'"toolu_{rng.randint(1, 3)}"', '"call|0"'))
            case 6:
                history.insert(index, rng.choice([make_user, make_assistant, make_system])("Inserted.", created=1))
            case 7 if blocks and blocks[0]["type"] == "tool_result":
                blocks[0]["is_error"] = True
    return [*history, make_user("Continue.")]


def test_damaged_histories_give_accepted_deterministic_requests():
    for seed in range(600):
        history = damage_history(random.Random(seed))
        messages = repair_history(*history)
        assert "su" not in get_roles(messages), seed
        assert len(find_blocks(messages, "image")) == len(find_blocks(history, "image")), seed
        for text in ("Note.", "Inserted.", "Found.", "High at six.", "Tide table", "tides"):
            assert json.dumps(messages).count(text) == json.dumps(history).count(text), seed
        assert_identical(build_request_messages(messages).get_messages(), messages)
        incremental = RequestMessages()
        for message in history:
            incremental.add(message)
            incremental.get_messages()
        assert incremental.get_messages() == messages, seed


def test_allowed_keys_match_sdk_param_types():
    param_types = typing.get_args(beta.BetaContentBlockParam) + typing.get_args(beta_tool_result_block_param.Content)
    sdk_keys = {}
    for param_type in filter(lambda option: hasattr(option, "__required_keys__"), param_types):
        hints = typing.get_type_hints(param_type, include_extras=True)
        [block_type] = typing.get_args(typing.get_args(hints["type"])[0])
        sdk_keys[block_type] = set(hints)
        for key, hint in hints.items():
            if typing.get_origin(hint) is not typing.Required and hint is not object:
                assert is_nullable(block_type, key) == (type(None) in typing.get_args(hint)), (block_type, key)
    assert sdk_keys == BLOCK_KEYS
    for role, keys in MESSAGE_KEYS.items():
        assert keys == set(typing.get_type_hints(getattr(beta, f"Beta{role.title()}MessageParam")))
    for citation_type in typing.get_args(beta.BetaTextCitationParam):
        assert "file_id" not in typing.get_type_hints(citation_type)


def test_recorded_accepted_requests_are_unchanged(recordings):
    requests = [json.loads(path.read_text()) for path in (recordings / "requests/accepted").glob("*.json")]
    for path in (recordings / "conversations").glob("*.json"):
        requests += [turn["request"] for turn in json.loads(path.read_text())["turns"]]
    assert len(requests) > 100
    for request in requests:
        messages = build_request_messages(request["messages"]).get_messages()
        # One request starts with an assistant message, which gets a user message before it.
        start = int(messages[0]["role"] != request["messages"][0]["role"])
        assert_identical(messages[start:], request["messages"])


def test_recorded_reply_blocks_are_sent_as_received(recordings):
    paths = sorted((recordings / "streams").glob("*.json"))
    assert len(paths) > 100
    for path in paths:
        content = json.loads(path.read_text())["content"]
        blocks = [block for block in content if block["type"] != "text" or block["text"].strip()]
        # A continuation holds results of server calls that an earlier reply made.
        earlier_ids = {b["tool_use_id"] for b in blocks if "tool_use_id" in b} - {b.get("id") for b in blocks}
        earlier_calls = [{**SERVER_CALL, "id": call_id} for call_id in earlier_ids]
        history = [make_user("Go."), make_assistant("Working.", *earlier_calls), make_assistant(*blocks)]
        assert build_request_messages(history).get_messages()[2:] == ([history[2]] if blocks else []), path.name


def test_recorded_rejection_of_text_after_call_is_repaired(recordings):
    [path] = (recordings / "requests/rejected").glob("*malformed-assistant-tool-order*")
    history = json.loads(path.read_text())["request"]["messages"]
    assert get_refusal(history) is not None
    repair_history(*history)
