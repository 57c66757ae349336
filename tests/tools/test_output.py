import datetime
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support import assert_sendable, collect_events, filter_events, make_agent

from callstream import LimitError, Limits, events, tool
from callstream.testing import Call, HttpError, Thinking


class Verdict(BaseModel):
    score: int = Field(le=10)


def test_a_typed_answer_beside_tools():
    look = tool(lambda: 1, name="look")
    params = {"output_config": {"effort": "low"}}
    agent, api = make_agent(
        Call("look"), [Thinking("Hm."), '{"score": 7}'], tools=[look], output=Verdict, params=params
    )
    assert agent.run_sync("Go.").output == Verdict(score=7)
    config = api.requests[0]["output_config"]
    assert config["effort"] == "low" and config["format"]["schema"]["additionalProperties"] is False


@pytest.mark.parametrize(
    ("invalid_text", "problem"), [('{"score": 11}', "score: must satisfy maximum"), ("", "not valid JSON")]
)
def test_invalid_answer_is_retried_with_its_problems(invalid_text, problem):
    agent, api = make_agent(invalid_text, '{"score": 10}', output=Verdict)
    result = agent.run_sync("Go.")
    assert (result.output, result.text) == (Verdict(score=10), '{"score": 10}')
    assert problem in api.requests[1]["messages"][-1]["content"][0]["text"]


def test_invalid_answers_are_bounded():
    agent, api = make_agent(lambda request: "{}", output=Verdict, limits=Limits(retries=2))
    with pytest.raises(LimitError, match="score: is required") as caught:
        agent.run_sync("Go.")
    assert len(api.requests) == 3
    assert_sendable(caught.value.messages)


def test_non_strict_type_is_requested_in_the_system_prompt():
    agent, api = make_agent('{"a": 1}', output=dict[str, int], system="Count.")
    assert agent.run_sync("Go.").output == {"a": 1}
    assert "output_config" not in api.requests[0]
    assert "additionalProperties" in api.requests[0]["system"][1]["text"]


def test_output_format_is_dropped_on_a_platform_without_it():
    agent, api = make_agent(
        HttpError(400, "output_config.format: Extra inputs are not permitted"), "[1]", output=list[int]
    )
    assert agent.run_sync("Go.").output == [1]
    assert "output_config" not in api.requests[1]


def test_an_answer_is_validated_once():
    validated_values = []
    agent, _ = make_agent(
        "[1]",
        output=Annotated[
            list[int], AfterValidator(lambda value: validated_values.append(value) or len(validated_values))
        ],
    )
    assert agent.run_sync("Go.").output == 1 and validated_values == [[1]]


def test_an_invalid_answer_does_not_become_another_option():
    class Due(BaseModel):
        due: datetime.date

    class Unknown(BaseModel):
        note: str = ""

    agent, _ = make_agent('{"due": "2027-02-30"}', '{"due": "2027-02-28"}', output=Due | Unknown)
    assert agent.run_sync("Go.").output == Due(due=datetime.date(2027, 2, 28))


@pytest.mark.parametrize(
    "template",
    ["```json\n{}\n```", "```\n{}\n```\n", "```JSON {}```", "~~~json\r\n{}\r\n~~~", "Here:\n````json\n{}\n````\nDone."],
)
def test_answer_in_a_code_fence_is_parsed(template):
    agent, _ = make_agent(template.format('{"code": "```py"}'), output=dict[str, str])
    assert agent.run_sync("Go.").output == {"code": "```py"}


@pytest.mark.parametrize("text", ["```json\n1\n```\nor\n```json\n2\n```", "```json\n1", '{"a": "```json 1```"'])
def test_ambiguous_or_unclosed_code_fence_is_invalid(text):
    agent, _ = make_agent(text, "3", output=int)
    assert agent.run_sync("Go.").output == 3


class RecursiveReport(BaseModel):
    verdicts: list[Verdict] = Field(alias="rows")
    appendix: RecursiveReport | None = None


@dataclass
class DataclassReport:
    rows: list[Verdict]


class TypedDictReport(TypedDict):
    rows: list[Verdict]


@pytest.mark.anyio
@pytest.mark.parametrize("output", [RecursiveReport, DataclassReport, TypedDictReport])
async def test_previewed_fields_have_their_declared_type(output):
    agent, _ = make_agent('{"rows": [{"score": 1}]}', output=output)
    delta = filter_events(events.OutputDelta, (await collect_events(agent.stream("Go.")))[0])[-1]
    assert delta.finished("rows") == delta.finished_items("rows") == [Verdict(score=1)]


def test_code_fence_may_open_after_prose_on_the_same_line():
    agent, _ = make_agent('Here it is: ```json\n{"count": 2}\n```', output=dict[str, int])
    assert agent.run_sync("Go.").output == {"count": 2}
