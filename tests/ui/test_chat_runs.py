"""A conversation's runs: streaming, reloads, stops, restarts and replicas."""

import json

import anyio
import httpx2
import pytest
from chat_support import (
    PNG_DATA,
    Client,
    answer_approvals,
    authenticate,
    get_text,
    get_tool_parts,
    make_chat,
    make_user_message,
    open_prompt,
    open_stream,
    parse_events,
)
from fastapi import FastAPI
from postgres_server import postgres_server, postgres_url  # noqa: F401
from pydantic import BaseModel
from support import get_result_contents, make_agent

from callstream import Limits, tool
from callstream.journal import MemoryJournal, PostgresJournal
from callstream.testing import Call, Fault, HttpError, Pause, Thinking
from callstream.ui import ChatApp, ChatUser

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])
MAIL = Call("send_mail", {"to": "bob"}, id="mail")


async def test_history_is_stored_and_a_follow_up_continues_it():
    chat = make_chat([Thinking("Hmm."), "Hello."], "Again.")
    async with chat.app.lifespan():
        assert get_text(await chat.client.send_text("Hi.")) == "Hello."
        assert get_text(await chat.client.send_text("More.")) == "Again."
    assert [message["role"] for message in chat.api.requests[1]["messages"]] == ["user", "assistant", "user"]
    messages = await chat.client.get_messages()
    texts = [[part["text"] for part in message["parts"] if "text" in part] for message in messages]
    assert texts == [["Hi."], ["Hmm.", "Hello."], ["More."], ["Again."]]
    assert messages[1]["metadata"]["status"] == "finished" and float(messages[1]["metadata"]["costUsd"]) > 0


@asyncio_only
async def test_runner_notes_and_invalid_answers_are_not_displayed():
    class Answer(BaseModel):
        count: int

    chat = make_chat('{"count": "many"}', '{"count": 3}', output=Answer)
    await chat.client.send_text("Count.")
    assert "required format" in json.dumps(chat.api.requests[1])
    prompt, answer = await chat.client.get_messages()
    assert [part.get("text") for part in prompt["parts"] + answer["parts"]] == ["Count.", None, '{"count": 3}']


@asyncio_only
async def test_an_image_reaches_the_model_and_is_displayed_after_a_reload():
    chat = make_chat("A pixel.")
    image = {"type": "file", "mediaType": "image/png", "url": f"data:image/png;base64,{PNG_DATA}"}
    parse_events(await chat.client.post_messages({"id": "m1", "role": "user", "parts": [image]}))
    assert chat.api.requests[0]["messages"][0]["content"][0]["source"]["data"] == PNG_DATA
    assert (await chat.client.get_messages())[0]["parts"] == [image]


async def test_a_run_outlives_its_client_and_a_reload_takes_no_lock(monkeypatch):
    gate = anyio.Event()
    chat = make_chat(["First. ", Pause(gate.wait), "Second."])
    async with chat.app.lifespan():
        async with open_prompt(chat.app) as first:
            await first.read_until("First.")
        monkeypatch.setattr(chat.journal, "claim", None)
        assert (await chat.client.get_last_message())["parts"][-1]["text"] == "First. "
        async with open_stream(chat.app) as second:
            await second.read_until("First.")
            gate.set()
            await second.read_until("[DONE]")
    assert get_text(second.events) == "First. Second."
    assert len(chat.api.requests) == 1


@asyncio_only
async def test_a_stalled_client_delays_nothing_and_then_receives_one_merged_delta():
    gate, text = anyio.Event(), "x" * 60_000
    chat = make_chat(["Start.", Pause(gate.wait), text, "End."])
    async with open_prompt(chat.app) as stalled:
        await stalled.read_until("Start.")
        gate.set()
        await chat.client.wait_until_displayed('"finished"')
        await stalled.read_until("[DONE]")
    assert get_text(stalled.events) == f"Start.{text}End."
    assert sum(event["type"] == "text-delta" for event in stalled.events) <= 3


@asyncio_only
async def test_progress_is_streamed_and_a_second_prompt_is_refused_meanwhile():
    chat = make_chat(Call("export"), "Done.")
    async with open_prompt(chat.app) as stream:
        await stream.read_until("Halfway")
        assert (await chat.client.post_messages(make_user_message("Other."))).status_code == 409
        chat.gate.set()
        await stream.read_until("[DONE]")
    outputs = [event["output"] for event in stream.events if event["type"] == "tool-output-available"]
    assert outputs == [{"message": "Halfway", "done": 1, "total": 2}, "Exported with deps of ada."]
    assert len(await chat.client.get_messages()) == 2


@asyncio_only
async def test_a_rate_limit_wait_is_reported():
    chat = make_chat(HttpError(429, headers={"retry-after": "30"}), "Done.")
    async with chat.app.lifespan(), open_prompt(chat.app) as stream:
        await stream.read_until('"seconds"')
    assert stream.events[-1]["messageMetadata"]["delay"]["seconds"] > 20


@asyncio_only
async def test_a_repeated_prompt_is_answered_once():
    chat = make_chat("Hello.")
    responses = []

    async def send_prompt():
        responses.append(get_text(await chat.client.send_text("Hi.")))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send_prompt)
        tasks.start_soon(send_prompt)
    await send_prompt()
    assert responses == ["Hello."] * 3 and len(chat.api.requests) == 1


@asyncio_only
async def test_a_denial_is_stored_and_a_new_prompt_supersedes_an_approval():
    chat = make_chat(MAIL, "Understood.", Call("send_mail", {"to": "eve"}), "Fine.")
    await chat.client.send_text("Mail Bob.")
    parse_events(
        await chat.client.post_messages(answer_approvals(await chat.client.get_last_message(), False, reason="No."))
    )
    await chat.client.send_text("Mail Eve.")
    stale = await chat.client.get_last_message()
    await chat.client.send_text("Never mind.")
    assert (await chat.client.post_messages(answer_approvals(stale))).status_code == 409
    denied, superseded = [part for message in await chat.client.get_messages() for part in get_tool_parts(message)]
    assert (denied["state"], denied["approval"]["reason"]) == ("output-denied", "No.")
    assert superseded["toolMetadata"] == {"outcome": "not_run"} and chat.sent == []


async def test_an_interrupted_run_continues_after_a_restart_without_repeating_a_call():
    before = make_chat(Call("export"))
    async with before.app.lifespan(), open_prompt(before.app) as stream:
        await stream.read_until("Halfway")
    after = make_chat("Recovered.", journal=before.journal)
    async with after.app.lifespan():
        chunks = parse_events(await after.client.get_stream())
    assert get_text(chunks) == "Recovered." and after.sent == []
    assert [chunk["toolMetadata"] for chunk in chunks if "toolMetadata" in chunk] == [{"outcome": "outcome_unknown"}]


@asyncio_only
async def test_a_shutdown_ends_open_streams_with_an_error():
    chat = make_chat(["Partial", Pause(anyio.sleep_forever)])
    async with open_prompt(chat.app) as stream:
        async with chat.app.lifespan():
            await stream.read_until("Partial")
        await stream.read_until("[DONE]")
    assert "interrupted" in stream.events[-1]["errorText"]


@pytest.mark.parametrize(
    ("reply", "marker", "outcomes"),
    [
        (["Partial", Pause(anyio.sleep_forever)], "Partial", []),
        (Call("export"), "Halfway", ["outcome_unknown"]),
        (MAIL, "tool-approval-request", ["not_run"]),
    ],
    ids=["streaming", "calling", "paused"],
)
async def test_a_stopped_run_stays_stopped_after_a_restart(reply, marker, outcomes):
    before = make_chat(reply)
    async with before.app.lifespan(), open_prompt(before.app) as stream:
        await stream.read_until(marker)
        displayed = await before.client.get_last_message()
        assert (await before.client.stop_run()).status_code == 204
    after = make_chat("Next.", journal=before.journal)
    async with after.app.lifespan():
        assert {"type": "abort"} in parse_events(await after.client.get_stream())
        assert (await after.client.post_messages(answer_approvals(displayed))).status_code in (400, 409)
        message = await after.client.get_last_message()
        assert message["metadata"]["status"] == "stopped" and after.api.requests == after.sent == []
        assert [part["toolMetadata"]["outcome"] for part in get_tool_parts(message)] == outcomes
        assert [run.status for run in await after.journal.runs()] == ["failed"]
        assert get_text(await after.client.send_text("Something else.")) == "Next."
    assert (await after.client.get_messages())[1] == message


@asyncio_only
async def test_a_failed_run_reports_no_exception_text():
    @tool
    async def crash() -> str:
        """Fail."""
        raise OSError("secret path")

    chat = make_chat(Call("crash"), HttpError(400, "secret detail"), extra_tools=[crash])
    live = await chat.client.post_messages(make_user_message("Go."))
    assert parse_events(live)[-1] == {"type": "error", "errorText": "The request to the model failed."}
    ag_ui = await chat.client.post_ag_ui()
    assert parse_events(ag_ui)[-1]["type"] == "RUN_ERROR"
    assert "secret" not in live.text + ag_ui.text + json.dumps(await chat.client.get_messages())


@asyncio_only
async def test_a_journal_failure_interrupts_the_reply():
    class FullJournal(MemoryJournal):
        async def append(self, run_id, records, status):
            raise OSError("secret path")

    response = await make_chat("Hello.", journal=FullJournal()).client.post_messages(make_user_message("Go."))
    assert parse_events(response)[-1]["type"] == "error" and "secret" not in response.text


@asyncio_only
async def test_an_early_call_of_a_discarded_reply_is_never_mentioned_again():
    @tool(read_only=True)
    async def read_file() -> str:
        """Read the file."""
        return "Contents."

    gate = anyio.Event()
    first = [Call("read_file", id="early"), "Text", Pause(gate.wait), Fault("drop")]
    chat = make_chat(first, [Call("read_file", id="kept")], "Done.", extra_tools=[read_file], limits=Limits(retries=1))
    async with open_prompt(chat.app) as stream:
        await stream.read_until("Contents.")
        gate.set()
        await stream.read_until("[DONE]")
    later = stream.events[stream.events.index({"type": "reset-step"}) :]
    assert {event["toolCallId"] for event in later if "toolCallId" in event} == {"kept"}
    assert [part["output"] for part in get_tool_parts(await chat.client.get_last_message())] == ["Contents."]


@asyncio_only
async def test_server_tools_are_displayed_as_calls():
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "x"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    chat = make_chat([use, result, "Nothing."])
    assert any(chunk["type"] == "tool-output-available" for chunk in await chat.client.send_text("Search."))
    (part,) = get_tool_parts(await chat.client.get_last_message())
    assert (part["type"], part["input"], part["state"]) == ("tool-web_search", {"query": "x"}, "output-available")


@asyncio_only
async def test_conversations_are_listed_for_their_user_only():
    chat = make_chat(lambda request: "Done.")
    await chat.client.with_ids("ada", "a/1").send_text("First\n  prompt")
    await chat.client.with_ids("ada", "b").send_text("Second")
    await chat.client.with_ids("ada/a", "1").send_text("Not hers")
    listed = await chat.app.list_conversations(ChatUser("ada"))
    assert [(info.id, info.title) for info in listed] == [("b", "Second"), ("a/1", "First prompt")]


@asyncio_only
async def test_a_user_can_have_another_agent():
    default, _ = make_agent(journal=MemoryJournal())
    other, _ = make_agent("From the other agent.")

    async def select_agent(request):
        return ChatUser("ada", agent=other)

    transport = httpx2.ASGITransport(ChatApp(default, authenticate=select_agent))
    client = Client(httpx2.AsyncClient(transport=transport, base_url="http://chat.invalid", trust_env=False))
    assert get_text(await client.send_text("Hi.")) == "From the other agent."
    assert len(await default.journal.runs()) == 1


async def test_a_mounted_app_without_its_lifespan_works_on_asyncio_and_explains_itself_on_trio(anyio_backend):
    app = FastAPI()
    app.mount("/api", ChatApp(make_agent("Hello.", journal=MemoryJournal())[0], authenticate=authenticate))
    transport = httpx2.ASGITransport(app)
    client = Client(httpx2.AsyncClient(transport=transport, base_url="http://chat.invalid/api", trust_env=False))
    if anyio_backend == "trio":
        with pytest.raises(RuntimeError, match=r"lifespan=chat\.lifespan"):
            await client.send_text("Hi.")
    else:
        assert get_text(await client.send_text("Hi.")) == "Hello."


@pytest.fixture
async def replica_journals(postgres_url):  # noqa: F811
    journals = PostgresJournal(postgres_url), PostgresJournal(postgres_url)
    yield journals
    for journal in journals:
        await journal.aclose()


@asyncio_only
@pytest.mark.postgres
async def test_replicas_share_an_approval_and_follow_each_other(replica_journals):
    gate = anyio.Event()
    first = make_chat(MAIL, journal=replica_journals[0])
    second = make_chat(["Mail sent. ", Call("export")], [Pause(gate.wait), "Done."], journal=replica_journals[1])
    async with first.app.lifespan(), second.app.lifespan(), anyio.create_task_group() as tasks:
        await first.client.send_text("Mail Bob.")
        approval = answer_approvals(await second.client.get_last_message())
        tasks.start_soon(second.client.post_messages, approval)
        await first.client.wait_until_displayed("Mail sent.")
        async with open_stream(first.app) as follower:
            await follower.read_until("Mail sent.")
            second.gate.set()
            await follower.read_until("Exported")
            gate.set()
            await follower.read_until("[DONE]")
        parse_events(await first.client.post_messages(approval))
    assert get_text(follower.events) == "Mail sent. Done."
    assert (first.sent, second.sent) == ([], ["bob", "export"])
    assert get_result_contents(second.api.requests[0]) == ["Sent to bob."]


@asyncio_only
@pytest.mark.postgres
async def test_a_stop_reaches_the_replica_that_owns_the_run(replica_journals):
    owner, other = (make_chat(Call("export"), journal=journal) for journal in replica_journals)
    async with owner.app.lifespan(), other.app.lifespan(), open_prompt(owner.app) as stream:
        await stream.read_until("Halfway")
        assert (await other.client.stop_run()).status_code == 204
        await stream.read_until('"abort"')
    assert (await other.client.get_last_message())["metadata"]["status"] == "stopped"
    assert [run.run_id for run in await other.journal.runs()] == ["chat/ada/c1"]


@asyncio_only
async def test_a_follower_takes_over_when_the_owner_shuts_down():
    owner = make_chat(["Step one. ", Call("export")])
    other = make_chat("Step two.", journal=owner.journal)
    shutdown = anyio.Event()

    async def run_owner():
        async with owner.app.lifespan(), open_prompt(owner.app):
            await shutdown.wait()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_owner)
        await owner.client.wait_until_displayed("Halfway")
        async with open_stream(other.app) as follower:
            await follower.read_until("Step one.")
            shutdown.set()
            await follower.read_until("[DONE]")
    assert get_text(follower.events) == "Step one. Step two."


@pytest.fixture
async def abandoned_stop(monkeypatch):
    """The journal of an interrupted run, after its owner and a replica that asked it to stop were both killed."""
    chat = make_chat(Call("export"))
    async with chat.app.lifespan(), open_prompt(chat.app) as stream:
        await stream.read_until("Halfway")
    await chat.journal.claim("chat/ada/c1")
    with monkeypatch.context() as patch:
        patch.setattr(chat.journal, "delete", lambda run_id: anyio.sleep(0))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(chat.client.stop_run)
            await wait_for_run_count(chat.journal, 2)
            tasks.cancel_scope.cancel()
    await chat.journal.release("chat/ada/c1")
    return chat.journal


async def wait_for_run_count(journal, expected):
    with anyio.fail_after(20):
        while len(await journal.runs()) != expected:
            await anyio.sleep(0.01)


@asyncio_only
async def test_an_abandoned_stop_request_is_a_finished_run_that_the_next_owner_deletes(abandoned_stop):
    chat = make_chat([Pause(anyio.sleep_forever)], journal=abandoned_stop)
    _, request = await chat.journal.runs()
    assert request.status == "finished" and "chat/ada/c1" in str(await chat.journal.transcript(request.run_id))
    assert (await chat.agent.resume(request.run_id)).pending == [] == chat.api.requests
    assert {"type": "abort"} in parse_events(await chat.client.get_stream())
    assert [run.run_id for run in await chat.journal.runs()] == ["chat/ada/c1"]


@asyncio_only
async def test_an_abandoned_stop_request_does_not_stop_a_new_conversation_with_the_same_id(abandoned_stop):
    chat = make_chat(Call("export"), "Done.", journal=abandoned_stop)
    await chat.journal.delete("chat/ada/c1")
    async with chat.app.lifespan(), open_prompt(chat.app, "Start again.") as stream:
        await stream.read_until("Halfway")
        await wait_for_run_count(chat.journal, 1)
        chat.gate.set()
        await stream.read_until("Done.")
