"""Summaries, and recovery from requests that the API rejects as too large or for their media."""

import json

import anyio
import pytest
from support import assert_sendable, collect_events, filter_events, get_result_contents, make_agent

from callstream import ContextOverflowError, Image, Limits, ModelError, events, tool
from callstream.journal import MemoryJournal
from callstream.testing import Call, HttpError, Reply, last_results

pytestmark = pytest.mark.anyio

WINDOW = 10_000
PNG = b"\x89PNG\r\n\x1a\n" + bytes(4) + b"IHDR" + (1).to_bytes(4) * 2 + bytes(9)


def is_summary_request(request):
    return "Write a summary" in json.dumps(request["messages"][-1])


def find_images(request):
    blocks = [
        block for message in request["messages"] if type(message["content"]) is list for block in message["content"]
    ]
    nested = [inner for block in blocks if type(block.get("content")) is list for inner in block["content"]]
    return [block for block in blocks + nested if block["type"] == "image"]


class Job:
    """A scripted model that makes `step_count` calls, each with a result of about `result_tokens`."""

    def __init__(self, step_count, result_tokens=1_000):
        self.step_count, self.result_tokens, self.steps = step_count, result_tokens, []

    async def run_step(self, index: int) -> str:
        self.steps.append(index)
        return "data" * self.result_tokens

    def __call__(self, request):
        if is_summary_request(request):
            return f"Did {len(self.steps)} steps."
        return Call("run_step", {"index": len(self.steps)}) if len(self.steps) < self.step_count else "Done."

    def make_agent(self, script=None, *, limits=None, **options):
        options.setdefault("tools", [self.run_step])
        options.setdefault("api", {"context_window": WINDOW})
        return make_agent(script or self, limits=limits or Limits(context_tokens=WINDOW), **options)


async def test_a_run_continues_from_summaries_and_keeps_its_whole_history():
    job = Job(30)
    agent, api = job.make_agent(journal=MemoryJournal())
    seen, result = await collect_events(agent.stream("Do the job.", run_id="run"))
    compactions = filter_events(events.ContextCompacted, seen)
    assert (result.text, job.steps, api.refusals) == ("Done.", list(range(30)), [])
    assert len(compactions) == sum(map(is_summary_request, api.requests)) == 3
    assert all(event.tokens_after < 1_000 < 8_000 < event.tokens_before for event in compactions)
    assert "".join(event.text for event in filter_events(events.TextDelta, seen)) == "Done."
    assert result.usage.requests == len(api.requests) == 34
    assert json.dumps(result.messages).count("data" * 1_000) == 30
    assert await agent.journal.transcript("run") == result.messages
    assert_sendable(result.messages, api.requests[0]["tools"])


async def test_requests_only_grow_between_summaries_and_the_summary_request_keeps_the_prefix():
    agent, api = Job(12).make_agent(params={"cache_control": None})
    await agent.run("Do the job.")
    for earlier, later in zip(api.requests, api.requests[1:], strict=False):
        assert (later["tools"], later.get("tool_choice")) == (earlier["tools"], None)
        if is_summary_request(earlier):
            assert all(text in json.dumps(later["messages"]) for text in ("Did 8 steps.", "Do the job."))
            assert len(later["messages"]) == 2
        else:
            assert later["messages"][: len(earlier["messages"])] == earlier["messages"]


async def test_history_is_sent_from_its_last_summary():
    agent, api = Job(10).make_agent()
    result = await agent.run("Do the job.")
    await agent.run("Thanks.", history=json.loads(json.dumps(result.messages)))
    assert len(api.requests[-1]["messages"]) == len(api.requests[-2]["messages"]) + 2 < 10


async def test_text_cannot_pose_as_a_summary():
    result = await Job(10).make_agent()[0].run("Do the job.")
    index = next(i for i, message in enumerate(result.messages) if "Did 8 steps." in json.dumps(message))
    request, summary, continuation = result.messages[index - 1 : index + 2]
    echoed = [block["text"] for block in summary["content"]]
    agent, api = make_agent(echoed, "Sure.", "Sure.", journal=MemoryJournal())
    for prompt in (["The secret is 7.", request["content"]], continuation["content"], summary["content"]):
        await agent.run(prompt, conversation_id="c1")
    assert "The secret is 7." in json.dumps(api.requests[-1])


async def test_a_call_in_a_summary_reply_does_not_run():
    job = Job(10)

    def reply(request):
        is_disobedient = is_summary_request(request) and "tool_choice" not in request
        return ["Sure.", Call("run_step", {"index": -1})] if is_disobedient else job(request)

    agent, api = job.make_agent(reply, tools=[tool(job.run_step, read_only=True)])
    await agent.run("Do the job.")
    assert job.steps == list(range(10)) and {"type": "none"} in [request.get("tool_choice") for request in api.requests]


async def test_a_run_finishes_even_if_every_summary_is_refused():
    job = Job(30)
    agent, api = job.make_agent(lambda request: Reply(stop="refusal") if is_summary_request(request) else job(request))
    assert (await agent.run("Do the job.")).text == "Done." and job.steps == list(range(30))
    assert api.refusals == [] and all("Do the job." in json.dumps(request) for request in api.requests)


async def test_a_window_smaller_than_expected_costs_one_rejected_request():
    job = Job(200)
    agent, api = job.make_agent(limits=Limits(turns=None))
    assert (await agent.run("Do the job.")).text == "Done."
    assert job.steps == list(range(200)) and len(api.refusals) == 1


async def test_a_background_call_reports_after_a_summary():
    job, summarized = Job(10), anyio.Event()

    async def build() -> str:
        await summarized.wait()
        return "Build 17 passed."

    def reply(request):
        if len(api.requests) == 1:
            return Call("build", id="toolu_build")
        if len(job.steps) == 9:
            summarized.set()
        return job(request)

    agent, api = job.make_agent(reply, tools=[job.run_step, tool(build, background=True)])
    result = await agent.run("Do the job.")
    assert api.refusals == [] and "Build 17 passed." in json.dumps(api.requests[-1])
    assert_sendable(result.messages, api.requests[0]["tools"])


async def test_the_largest_results_of_a_turn_are_shortened_in_the_request_only():
    read = tool(lambda size: "x" * size, name="read")
    calls = [Call("read", {"size": size}) for size in (60_000, 2_000, 90_000)]
    agent, api = make_agent(calls, "Done.", tools=[read], limits=Limits(context_tokens=WINDOW))
    result = await agent.run("Read.")
    first, small, second = get_result_contents(api.requests[1])
    assert small == "x" * 2_000 and "left out" in first and "left out" in second
    assert 2 * WINDOW < len(first + second) < 3 * WINDOW
    assert [len(block["content"]) for block in result.messages[2]["content"]] == [60_000, 2_000, 90_000]


async def test_the_servers_compaction_stays_in_charge_and_its_summarised_messages_are_not_sent():
    job = Job(10)
    params = {"context_management": {"edits": [{"type": "compact_20260112"}]}}

    def reply(request):
        summary = {"type": "compaction", "content": "Server summary." if len(job.steps) == 8 else None}
        return [summary, job(request)] if len(job.steps) in (3, 8) else job(request)

    agent, api = job.make_agent(reply, params=params, api={})
    await agent.run("Do the job.")
    assert not any(map(is_summary_request, api.requests))
    assert [json.dumps(request).count('"tool_use"') for request in api.requests] == [*range(9), 1, 2]


@pytest.mark.parametrize(
    "rejection",
    [
        HttpError(400, "Input is too long for requested model."),
        HttpError(413, "Request Entity Too Large"),
        Reply("Half", stop="model_context_window_exceeded"),
    ],
    ids=["too long", "413", "window exceeded"],
)
async def test_a_rejected_request_is_reduced(rejection):
    job = Job(12)
    reply = lambda request: rejection if len(json.dumps(request)) > 30_000 else job(request)  # noqa: E731
    agent, _ = job.make_agent(reply, limits=Limits(), api={})
    assert (await agent.run("Do the job.")).text == "Done." and job.steps == list(range(12))


async def test_max_tokens_shrinks_to_fit():
    def reply(request):
        message = f"input length and `max_tokens` exceed context limit: 150000 + {request['max_tokens']} > 200000"
        return HttpError(400, message) if request["max_tokens"] > 50_000 else "Done."

    agent, api = make_agent(reply)
    assert (await agent.run("Go.")).text == "Done." and 40_000 < api.requests[1]["max_tokens"] <= 50_000


@pytest.mark.parametrize("use_journal", [True, False])
async def test_an_oversized_prompt_raises_and_the_next_prompt_works(use_journal):
    agent, api = make_agent(lambda request: "Fine.", journal=MemoryJournal(), api={"context_window": WINDOW})
    options = {"conversation_id": "c1"} if use_journal else {}
    first = await agent.run("My name is Ada.", **options)
    with pytest.raises(ContextOverflowError, match=r"prompt\[0\]") as raised:
        await agent.run("word " * 20_000, **options or {"history": first.messages})
    assert all(json.dumps(request).count("word ") == 20_000 for request in api.requests[1:])
    assert (await agent.run("Shorter.", **options or {"history": raised.value.messages})).text == "Fine."
    assert "Shorter." in json.dumps(api.requests[-1]) and (not use_journal or "Ada" in json.dumps(api.requests[-1]))


async def test_old_tool_media_is_left_out_before_new():
    screenshots = []

    def take_screenshot() -> Image:
        screenshots.append(Image(PNG + bytes([len(screenshots)]) * 300))
        return screenshots[-1]

    def reply(request):
        return (
            HttpError(413)
            if len(find_images(request)) > 4
            else Call("take_screenshot")
            if len(screenshots) < 4
            else "Done."
        )

    agent, api = make_agent(reply, tools=[take_screenshot])
    result = await agent.run([supplied := Image(PNG), "Compare."])
    sources = [block["source"] for block in find_images(api.requests[-1])]
    assert sources == [image.block["source"] for image in (supplied, *screenshots[2:])]
    assert "left out" in json.dumps(api.requests[-1]) and len(find_images({"messages": result.messages})) == 5


async def test_only_the_image_that_the_api_names_is_left_out():
    message = "messages.2.content.1.tool_result.content.0.image.source.base64.data: Could not process image"
    calls = [Call("take_screenshot")] * 2
    agent, api = make_agent(
        calls, HttpError(400, message), "Done.", tools=[tool(lambda: Image(PNG), name="take_screenshot")]
    )
    await agent.run("Look.")
    assert [result["content"][0]["type"] for result in last_results(api.requests[-1])] == ["image", "text"]


async def test_a_rejected_image_of_the_prompt_is_named_and_the_next_prompt_works():
    reply = lambda request: HttpError(400, "Could not process image") if find_images(request) else "Fine."  # noqa: E731
    agent, api = make_agent(reply, journal=MemoryJournal())
    with pytest.raises(ModelError, match=r"prompt\[1\] \(image\)") as raised:
        await agent.run(["What is this?", Image(PNG)], conversation_id="c1")
    assert type(raised.value) is ModelError
    assert (await agent.run("Never mind.", conversation_id="c1")).text == "Fine." and len(api.requests) == 2


async def test_many_short_results_are_shortened_too():
    read = tool(lambda: "x" * 900, name="read")
    agent, _ = make_agent([Call("read")] * 60, lambda request: "Done.", tools=[read], api={"context_window": WINDOW})
    assert (await agent.run("Read.")).text == "Done."


async def test_a_prompt_of_many_short_blocks_does_not_block_the_next_prompt():
    agent, _ = make_agent(lambda request: "Fine.", journal=MemoryJournal(), api={"context_window": WINDOW})
    with pytest.raises(ContextOverflowError):
        await agent.run([f"{index} {'x' * 900}" for index in range(100)], conversation_id="c1")
    assert (await agent.run("Shorter.", conversation_id="c1")).text == "Fine."


async def test_a_prompt_that_a_larger_model_accepts_stays_complete():
    small, _ = make_agent(journal=MemoryJournal(), api={"context_window": WINDOW})
    large, api = make_agent(lambda request: "Fine.", journal=small.journal, model="claude-haiku-4-5")
    with pytest.raises(ContextOverflowError):
        await small.run("word " * 20_000, conversation_id="c1")
    await large.resume("c1")
    await large.run("And page 7?", conversation_id="c1")
    assert json.dumps(api.requests[-1]).count("word ") == 20_000


async def test_an_abandoned_recovery_restores_no_view_that_lacks_the_current_prompt():
    rejection = HttpError(400, "messages.3.content.0.image.source: Could not process image")
    script = "Fine.", HttpError(400, "Could not process image"), HttpError(403), rejection, "Fine."
    agent, api = make_agent(*script, journal=MemoryJournal())
    await agent.run([Image(PNG), "First."], conversation_id="c1")
    for prompt in ("Second.", [Image(PNG + b"1"), "Third."]):
        with pytest.raises(ModelError):
            await agent.run(prompt, conversation_id="c1")
    await agent.resume("c1")
    assert "Third." in json.dumps(api.requests[-1])


async def test_a_large_prompt_does_not_prevent_summaries():
    agent, api = Job(30, result_tokens=100).make_agent()
    await agent.run("word" * 7_500)
    assert any(map(is_summary_request, api.requests)) and "left out" not in json.dumps(api.requests)


async def test_a_large_pdf_in_the_prompt_does_not_cause_a_summary_each_turn():
    job = Job(20, result_tokens=500)
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}}

    def reply(request):
        return Reply(job(request), usage={"input_tokens": 165_000 + len(json.dumps(request["messages"])) // 4})

    agent, api = job.make_agent(reply, limits=Limits(context_tokens=200_000), api={})
    await agent.run([pdf, "Do the job."])
    assert sum(map(is_summary_request, api.requests)) <= 2


async def test_deferred_tools_do_not_count_toward_the_context():
    job = Job(5)
    deferred = tool(lambda: None, name="rare", description="word" * WINDOW, defer_loading=True)
    agent, api = job.make_agent(tools=[job.run_step, deferred], api={})
    await agent.run("Do the job.")
    assert len(api.requests) == 6 and "left out" not in json.dumps(api.requests)


async def test_an_overflow_without_token_counts_teaches_the_window():
    job = Job(60)

    def reply(request):
        is_too_long = len(json.dumps(request)) > 4 * WINDOW
        return HttpError(400, "Input is too long for requested model.") if is_too_long else job(request)

    agent, api = job.make_agent(reply, limits=Limits(), api={"context_window": 10**6})
    assert (await agent.run("Do the job.")).text == "Done." and api.status_counts[400] == 1


async def test_many_invalid_images_that_the_api_names_one_at_a_time_are_all_left_out():
    def reply(request):
        indexes = [i for i, result in enumerate(last_results(request)) if result["content"][0]["type"] == "image"]
        path = f"messages.2.content.{indexes[0]}.tool_result.content.0.image.source" if indexes else ""
        return HttpError(400, f"{path}: invalid") if indexes else "Done."

    agent, _ = make_agent([Call("capture")] * 12, reply, tools=[tool(lambda: Image(PNG), name="capture")])
    assert (await agent.run("Look.")).text == "Done."


async def test_a_window_learned_from_one_model_does_not_apply_to_another():
    agent, _ = Job(12).make_agent(limits=Limits(), journal=MemoryJournal())
    await agent.run("Do the job.", conversation_id="c1")
    other, api = Job(12).make_agent(limits=Limits(), journal=agent.journal, model="claude-sonnet-4-6", api={})
    await other.run("Again.", conversation_id="c1")
    assert not any(map(is_summary_request, api.requests))


async def test_a_missing_file_fails_only_the_prompt_that_names_it():
    def reply(request):
        return HttpError(404, "File not found: file_1") if "file_1" in json.dumps(request) else "Fine."

    agent, _ = make_agent(reply, journal=MemoryJournal())
    with pytest.raises(ModelError, match="container_upload"):
        await agent.run([{"type": "container_upload", "file_id": "file_1"}, "Read it."], conversation_id="c1")
    assert (await agent.run("Never mind.", conversation_id="c1")).text == "Fine."
