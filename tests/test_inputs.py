"""Validation and copying of `prompt` and `history`."""

import base64
import enum
import io
from datetime import date
from pathlib import PurePath

import pytest
from anthropic.types import Message, TextBlock, ToolUseBlock, Usage
from anthropic.types.beta import BetaFallbackBlock
from support import make_agent

from callstream import Document
from callstream._inputs import read_history

PDF = b"%PDF-1.7 \xff"


def run_history(history, prompt="Go."):
    agent, api = make_agent("Done.")
    return agent.run_sync(prompt, history=history).messages, api.requests[0]["messages"]


def make_user(*blocks):
    return {"role": "user", "content": list(blocks)}


def make_call_message(input):
    return {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_1", "name": "f", "input": input}]}


def make_result(**fields):
    return {"type": "tool_result", "tool_use_id": "toolu_1", **fields}


def make_pdf_block(data):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


def make_nested_dict(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"child": value}
    return value


def make_cyclic_dict():
    value = {}
    value["left"] = value["right"] = value
    return value


MALFORMED_BLOCKS = [
    ({"type": "text", "content": "Hi."}, "required key 'text'"),
    ({"type": "text", "text": None}, "text must be of type str"),
    ({"type": "text", "text": "Hi.", "cache_control": True}, "cache_control must be of type dict"),
    ({"text": "Hi."}, "not a content block"),
    (7, "not a content block"),
    ({"type": "image", "source": "chart.png"}, "source must be of type dict"),
    ({"type": "image", "source": {"type": "base64", "data": "AA=="}}, "required key 'media_type'"),
    ({"type": "tool_result", "tool_call_id": "toolu_1"}, "required key 'tool_use_id'"),
    (make_result(content={"total": 3}), "content must be of type str or list"),
    (make_result(content=[{"type": "text"}]), r"content\[0\] is missing the required key 'text'"),
    (make_result(is_error="false"), "is_error must be of type bool"),
    (make_result(status="done"), "status must be 'running'"),
    (make_result(output="3"), "unsupported key 'output'"),
    (make_call_message({})["content"][0], "requires the role 'assistant'"),
    ({"type": "custom", "score": float("nan")}, "cannot represent the number nan"),
    ({"type": "custom", "value": object()}, "cannot be converted to JSON"),
    ({"type": "custom", "value": {1: "one"}}, "key must be of type str"),
    ({"type": "custom", "value": make_cyclic_dict()}, "cycle"),
    ({"type": "custom", "value": make_nested_dict(128)}, "deeper than 128"),
    (make_pdf_block(PDF), "not bytes"),
    (make_pdf_block(io.BytesIO()), "is empty"),
]


@pytest.mark.parametrize(("block", "reason"), MALFORMED_BLOCKS)
def test_malformed_block_error_names_its_path(block, reason):
    with pytest.raises((TypeError, ValueError), match=rf"^history\[1\]\.content\[1\].*{reason}"):
        run_history([make_user("Hi."), make_user("Hi.", block)])
    with pytest.raises((TypeError, ValueError), match=rf"^prompt\[1\].*{reason}"):
        run_history([], ["Hi.", block])


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (None, "not a message"),
        ({"role": "tool", "content": "3"}, "role must be"),
        ({"role": ["user"], "content": "Hi."}, "role must be"),
        ({"role": "user"}, "content is missing"),
        ({"role": "system", "output_config": {}}, "content is missing"),
        ({"role": "system", "output_config": "low"}, "output_config must be of type dict"),
        ({"role": "user", "content": {"type": "text", "text": "Hi."}}, "text or a list of content blocks"),
        ({"role": "user", "content": "Hi.", "output_config": {"effort": "low"}}, "only with the role 'system'"),
        ({"role": "assistant", "content": "", "tool_calls": [{"id": "call_1"}]}, "unsupported key 'tool_calls'"),
        ({"role": "assistant", "content": None, "refusal": "No."}, "unsupported key 'refusal'"),
        ({"role": "system", "content": [{"type": "tool_removal", "tool": {"type": "tool_reference"}}]}, "'name'"),
        (make_call_message('{"a": 1}'), "input must be of type dict"),
    ],
)
def test_malformed_message_error_names_its_index(message, reason):
    with pytest.raises((TypeError, ValueError), match=rf"^history\[2\].*{reason}"):
        run_history([make_user("Hi."), {"role": "assistant", "content": []}, message])


@pytest.mark.parametrize("fields", [{}, {"content": []}, {"content": ""}])
def test_effort_only_system_message_is_kept(fields):
    system = {"role": "system", "output_config": {"effort": "low"}}
    assert read_history([system | fields]) == [system | {"content": []}]


def test_path_and_file_object_are_read_as_base64(tmp_path):
    (path := tmp_path / "terms.pdf").write_bytes(PDF)
    history = [make_user("Hi."), make_call_message({}), make_user(make_result(content=[make_pdf_block(path)]))]
    messages, _ = run_history(history, [make_pdf_block(io.BytesIO(PDF))])
    expected = make_pdf_block(base64.b64encode(PDF).decode())
    assert messages[2]["content"][0]["content"] == [expected]
    assert messages[-2]["content"][-1] == expected
    with pytest.raises(ValueError, match=r"prompt\[0\].*absent\.pdf"):
        run_history([], [make_pdf_block(tmp_path / "absent.pdf")])


@pytest.mark.parametrize("convert", [lambda response: response, Message.model_dump])
def test_sdk_response_is_accepted_as_object_and_as_dump(convert):
    content = [TextBlock(type="text", text="Hello."), ToolUseBlock(type="tool_use", id="toolu_1", name="f", input={})]
    usage = Usage(input_tokens=1, output_tokens=1)
    response = Message.model_construct(id="msg_1", type="message", role="assistant", content=content, usage=usage)
    _, sent = run_history([make_user("Hi."), convert(response), make_user(make_result(content="3", is_error=None))])
    assert sent[1].keys() == {"role", "content"}
    assert (sent[1]["content"][0]["text"], sent[1]["content"][1]["id"]) == ("Hello.", "toolu_1")


def test_dumped_fallback_block_gets_its_wire_key():
    block = BetaFallbackBlock.model_construct(**{"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}})
    _, sent = run_history([make_user("Hi."), {"role": "assistant", "content": [block.model_dump(), "Hello."]}])
    assert sent[1]["content"][0]["from"] == {"model": "a"}


def test_history_keeps_unknown_blocks_null_cache_control_and_maximum_input_depth():
    history = [
        make_user({"type": "text", "text": "Hi.", "cache_control": None}, {"type": "custom", "value": None}),
        make_call_message(make_nested_dict(100)),
        make_user(make_result(content="3")),
    ]
    messages, _ = run_history(history, None)
    assert messages[:3] == history
    assert messages[0]["content"][0] is not history[0]["content"][0]


def test_python_values_become_plain_json():
    role = enum.Enum("Role", {"USER": "user"}, type=str).USER
    document = Document("Terms.")
    history = [
        {"role": role, "content": iter(["a\udc80"]), "tool_calls": None},
        make_call_message({"day": date(2027, 1, 2), "pair": (1, 2)}),
        make_user(make_result(content=(block for block in [document]))),
    ]
    messages, _ = run_history(iter(history))
    assert type(messages[0]["role"]) is str
    assert messages[0]["content"][0]["text"] == "a\ufffd"
    assert messages[1]["content"][0]["input"] == {"day": "2027-01-02", "pair": [1, 2]}
    assert messages[2]["content"][0]["content"] == [document.block]


def test_any_path_like_object_is_read_as_base64_data(tmp_path):
    (tmp_path / "report.pdf").write_bytes(b"%PDF-")
    source = {"type": "base64", "media_type": "application/pdf", "data": PurePath(tmp_path, "report.pdf")}
    agent, api = make_agent("Ok.")
    agent.run_sync([{"type": "document", "source": source}])
    assert api.requests[0]["messages"][0]["content"][0]["source"]["data"] == "JVBERi0="


def test_history_with_unsigned_thinking_continues_without_it():
    content = [{"type": "thinking", "thinking": "Greet.", "signature": ""}, {"type": "text", "text": "Hello."}]
    agent, api = make_agent("Ok.")
    history = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": content}]
    assert agent.run_sync("Go.", history=history).text == "Ok."
    assert [block["type"] for block in api.requests[-1]["messages"][1]["content"]] == ["text"]
