"""The scripted API's rules, compared with requests that the real API accepted and rejected."""

import json

import anthropic
import pytest
from support import MODEL

from callstream import Agent, ModelError
from callstream.testing import Call, ScriptedAPI, Thinking, refusal

# Rejections that the scripted API does not reproduce, with the reason.
UNSUPPORTED_REJECTIONS = {
    "container-setting": "about a request field, not history or schemas",
    "effort-xhigh": "about a request field, not history or schemas",
    "validation-error-carries-identity": "about a request field, not history or schemas",
    "uploaded-f": "file sources needed a beta header then, and the body alone is valid",
    "text-document-url-input": "the API decoded the image and could not read it",
    "hit-internal-l": "an unpublished limit of the grammar compiler; script it with HttpError",
}


def test_recorded_accepted_requests_are_accepted(recordings):
    paths = list((recordings / "requests" / "accepted").glob("*.json"))
    errors = {path.name: refusal(json.loads(path.read_text())) for path in paths}
    assert len(paths) >= 104
    assert {name: error for name, error in errors.items() if error} == {}


def test_recorded_rejected_requests_are_rejected_for_the_same_reason(recordings):
    phrases = ["found without", "unexpected", "budget_tokens", "expected shape", "Field required", "should be 'object'"]
    phrases += ["Circular", "union types", "optional parameters", "strict tools ("]
    checked_count = 0
    for path in (recordings / "requests" / "rejected").glob("*.json"):
        if not any(part in path.name for part in UNSUPPORTED_REJECTIONS):
            recorded = json.loads(path.read_text())
            message = refusal(recorded["request"])
            assert message, path.name
            if "web-search-tool" not in path.name:  # It violates two rules, and the API names the other.
                assert [p for p in phrases if p in message] == [p for p in phrases if p in str(recorded["error"])], (
                    message
                )
            checked_count += 1
    assert checked_count == 17


@pytest.mark.anyio
async def test_sdk_parses_streams_in_process_and_over_loopback():
    api = ScriptedAPI(lambda request: [Thinking("Hm."), "Hello there, reader.", Call("add", {"a": 1})], pace=0.0001)
    with api.serve() as url:
        for client in (api.client(), api.client(url)):
            request = {"model": MODEL, "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}
            async with client, client.messages.stream(**request) as stream:
                message = await stream.get_final_message()
                with pytest.raises(anthropic.BadRequestError, match="non-empty"):
                    await client.messages.create(**{**request, "messages": [{"role": "user", "content": ""}]})
            thinking, text, call = message.content
            assert (thinking.thinking, text.text, call.input) == ("Hm.", "Hello there, reader.", {"a": 1})


@pytest.mark.parametrize("raise_error", [lambda: 1 / 0, lambda: pytest.fail("Wrong.")])
def test_script_exception_fails_every_later_request(raise_error):
    agent = Agent("scripted", client=ScriptedAPI(lambda request: raise_error(), "Done.", "Done.").client())
    for _ in range(2):
        with pytest.raises(ModelError, match=r"(?s)The script failed.*(ZeroDivisionError|Wrong)"):
            agent.run_sync("Go.")


def make_message(role, *blocks, **extra):
    return {
        "role": role,
        "content": [{"type": "text", "text": b} if isinstance(b, str) else b for b in blocks],
        **extra,
    }


def make_document(*, has_citations):
    source = {"type": "text", "media_type": "text/plain", "data": "Text."}
    return {"type": "document", "source": source, "citations": {"enabled": has_citations}}


def make_call_turn(call_id):
    call = {"type": "tool_use", "id": call_id, "name": "add", "input": {}}
    return [make_message("assistant", call), make_message("user", {"type": "tool_result", "tool_use_id": call_id})]


PROMPT = make_message("user", "Hi.")
CITED, UNCITED = make_document(has_citations=True), make_document(has_citations=False)
OUTPUT_CONFIG = {"format": {"type": "json_schema", "schema": {"type": "string"}}}
FORCED = {"tool_choice": {"type": "any"}}


@pytest.mark.parametrize(
    ("valid_fields", "change", "expected"),
    [
        (
            {"messages": [PROMPT, *make_call_turn("call_1")]},
            {"messages": [PROMPT, *make_call_turn("functions.add:1")]},
            "should match pattern",
        ),
        ({}, {"messages": [make_message("user", "Hi.", name="Ann")]}, "messages.0.name: Extra inputs"),
        ({}, {"messages": [make_message("user", {"type": "text", "text": "Hi.", "id": 1})]}, "text.id: Extra inputs"),
        (
            {"messages": [PROMPT, make_message("system", "Be brief.")]},
            {"messages": [PROMPT, make_message("system", "Be brief."), PROMPT]},
            "cannot directly follow",
        ),
        (
            {"messages": [PROMPT, {"role": "system", "output_config": {"effort": "low"}}]},
            {"messages": [PROMPT, {"role": "system", "output_config": {}}]},
            "non-empty content",
        ),
        (
            {"messages": [make_message("user", CITED, CITED)]},
            {"messages": [make_message("user", CITED, UNCITED)]},
            "on all `document` blocks",
        ),
        ({"messages": [make_message("user", CITED)]}, {"output_config": OUTPUT_CONFIG}, "when output format is set"),
        ({}, {"messages": [PROMPT, make_message("assistant", UNCITED), PROMPT]}, "not permitted in `assistant`"),
        (FORCED, {"model": "claude-sonnet-5-6"}, "not supported for this model"),
        (FORCED, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "forces tool use"),
    ],
)
def test_one_change_makes_a_valid_request_invalid(valid_fields, change, expected):
    request = {"model": MODEL, "max_tokens": 2048, "messages": [PROMPT], **valid_fields}
    assert refusal(request) is None
    assert expected in refusal(request | change)
