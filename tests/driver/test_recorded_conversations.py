import json

import pytest
from support import make_agent

from callstream import Tool
from callstream.testing import Raw

pytestmark = pytest.mark.anyio


def normalize_message(message):
    """Without what the recording clients changed on their own: they drop `caller` and nulls, and add blank text."""
    blocks = [{k: v for k, v in b.items() if k not in ("caller", "cache_control") and v} for b in message["content"]]
    return [block for block in blocks if block["type"] != "text" or block.get("text", "").strip()]


def get_result_ids(message):
    return [block["tool_use_id"] for block in message["content"] if block["type"] == "tool_result"]


async def test_every_recorded_loop_replays(recordings, subtests):
    paths = sorted((recordings / "conversations").glob("*.json"))
    assert len(paths) >= 17
    for path in paths:
        with subtests.test(path.name):
            turns = json.loads(path.read_text())["turns"]
            first = turns[0]["request"]
            tools = [
                Tool.from_schema(t["name"], t.get("description", ""), t["input_schema"], lambda input: "ok")
                if "input_schema" in t
                else t
                for t in {t["name"]: t for turn in turns for t in turn["request"]["tools"]}.values()
            ]
            agent, api = make_agent(*[Raw(turn["response_sse"].encode()) for turn in turns], tools=tools)
            result = await agent.run(None, history=first["messages"])

            assert result.stop_reason == "end_turn"
            assert len(api.requests) == len(turns)
            for ours, turn in zip(api.requests[1:], turns[1:], strict=True):
                reply, results = ours["messages"][-2:]
                accepted_reply, accepted_results = turn["request"]["messages"][-2:]
                assert normalize_message(reply) == normalize_message(accepted_reply)
                assert get_result_ids(results) == get_result_ids(accepted_results)
                assert not any(block.get("is_error") for block in results["content"])
