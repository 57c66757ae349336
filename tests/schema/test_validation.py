import datetime
import enum
import re
import types
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Literal, NewType, TypeAliasType, TypeVar

import pytest
from pydantic import AliasPath, BaseModel, BeforeValidator, ConfigDict, Field, RootModel, model_validator
from support import call_once, collect_events, filter_events, make_agent

from callstream import Context, Tool, ToolDefinitionError, events, tool
from callstream.testing import Call


class Color(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass
class Flags:
    dry_run: bool = False


class Job(BaseModel):
    flags: list[Flags] = []


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


class StrictModel(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(BaseModel):
    kind: Literal["dog"]


class Tree(BaseModel):
    below: Tree | Leaf | None


class Leaf(BaseModel):
    below: Leaf | Tree | int


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Since(BaseModel):
    since: datetime.date


class AllOptional(BaseModel):
    dry_run: bool = False


class OpenSince(Since, extra="allow"):
    pass


class Stamped(Since):
    by: str = ""

    @model_validator(mode="before")
    @classmethod
    def stamp(cls, data):
        return {**data, "by": "us"}


class CustomInit(AllOptional):
    def __init__(self, **fields):
        super().__init__(**fields)


class UnionHolder(CustomInit):
    which: Since | AllOptional


class Red(StrictModel):
    kind: Literal[Color.RED]


class Blue(BaseModel):
    kind: Literal[Color.BLUE]


class Point(BaseModel, frozen=True):
    x: int


@dataclass
class Counted:
    count: int = field(init=False, default=0)


class AliasPathModel(BaseModel):
    first: int = Field(0, validation_alias=AliasPath("numbers", 0))


DAY, INVALID_DAY = datetime.date(2027, 1, 4), {"since": "2027-02-30"}


def make_handler(hint, received=None):
    def handler(value):
        received.append(value)

    handler.__annotations__ = {"value": hint}
    return handler


def call_with_value(hint, value):
    """Return the values that a handler with one parameter of this type received, and the result block."""
    received = []
    return received, call_once(make_handler(hint, received), {"value": value})[0]


@pytest.mark.parametrize(
    ("hint", "sent", "expected"),
    [
        (Color, "RED", Color.RED),
        (Literal["a", "A"], "A", "A"),
        (Pet, {"kind": "Cat", "lives": "9"}, Cat(kind="cat", lives=9)),
        (Since | AllOptional, {"since": "2027-01-04"}, Since(since=DAY)),
        (Since | AllOptional, {}, AllOptional()),
        (CustomInit | None, {}, CustomInit()),
        (OpenSince | AllOptional, {"since": "2027-01-04", "more": 1}, OpenSince(since=DAY, more=1)),
        (Stamped | AllOptional, {"since": "2027-01-04"}, Stamped(since=DAY)),
        (Annotated[AllOptional | Since, Field(union_mode="left_to_right")], {"since": "2027-01-04"}, Since(since=DAY)),
        (Literal[Color.RED], "Red", Color.RED),
        (
            Annotated[Red | Blue, Field(discriminator="kind")],
            {"kind": "red", "day": "2027-01-04"},
            Red(kind=Color.RED, day=DAY),
        ),
        (Decimal, "1.123456789012345678", Decimal("1.123456789012345678")),
        (dict[int, str], {"-1": "a", "0": "b"}, {-1: "a", 0: "b"}),
        (datetime.datetime | int, "2024", 2024),
        (Annotated[str, Field(pattern=re.compile("^(?!x)"))], "y", "y"),
        (int, "17", 17),
        (bool, "true", True),
        (bool | None, "False", False),
        (Literal[True], "true", True),
        (str | bool, "true", "true"),
        (int, 2.0, 2),
        (float | None, "1.5", 1.5),
        (Literal[1, 2], "2", 2),
        (int | str, "17", "17"),
        (str, "[1]", "[1]"),
        (list[int], "[1, 2]", [1, 2]),
        (Job, '{"flags": [{"dry_run": true}]}', Job(flags=[Flags(True)])),
        (Open, {"any": 1}, Open(any=1)),
        (StrictModel, {"day": "2027-01-04"}, StrictModel(day=datetime.date(2027, 1, 4))),
        (Annotated[datetime.date, BeforeValidator(str.strip)], " 2027-01-04", datetime.date(2027, 1, 4)),
    ],
)
def test_exact_and_coercible_input_is_accepted(hint, sent, expected):
    received, _ = call_with_value(hint, sent)
    assert received == [expected] and type(received[0]) is type(expected)


@pytest.mark.parametrize(
    ("hint", "sent", "problem"),
    [
        (Job, {"flags": [{"dryrun": True}]}, "value.flags.0.dryrun: is not a known key"),
        (Job | None, {"flag": []}, "value.flag: is not a known key"),
        (Pet, {"kind": "cat", "lives": 9, "age": 1}, "value.age: is not a known key"),
        (Since | AllOptional, INVALID_DAY, "since: Input should be a valid date"),
        (Since | AllOptional, '{"since": "2027-02-30"}', "since: Input should be a valid date"),
        (Since | Flags | None, INVALID_DAY, "since: Input should be a valid date"),
        (list[Since] | list[AllOptional], [INVALID_DAY], "since: Input should be a valid date"),
        (OpenSince | AllOptional, {**INVALID_DAY, "more": 1}, "since: Input should be a valid date"),
        (tuple[Open, Since | AllOptional], [{"more": 1}, INVALID_DAY], "since: Input should be a valid date"),
        (datetime.datetime, "20240315", "value: must have the format date-time"),
        (datetime.date, "0", "value: must have the format date"),
        (datetime.date | bool, "yes", "value: must have the format date"),
        (Annotated[str, Field(pattern="^a")] | bool, "yes", "value: must satisfy pattern"),
        (Annotated[int, Field(multiple_of=2)] | bool, 1, "value: must satisfy multipleOf"),
        (Decimal, 0.1, "value: must be string, not number"),
        (Decimal, "1_0", "value: must have the format decimal"),
        (int, 1e23, "value: must be integer, not number"),
        (int, "9007199254740993.0", "value: must be integer, not string"),
        pytest.param(float, 10**400, "value: is out of range", id="huge"),
        (dict[int, str], {"1": "a", "01": "b"}, "value.01: is a key that must have the format integer"),
        (Counted, {"count": 9}, "value.count: is not a known key"),
        (set[Point], [{"x": 1}, {"x": 1}], "value: must satisfy uniqueItems"),
        (bool, "yes", "value: must be boolean, not string"),
        (bool, "1", "value: must be boolean, not string"),
        (int, "true", "value: must be integer, not string"),
        (bool, 1, "value: must be boolean, not integer"),
        (int, True, "value: must be integer, not boolean"),
        (int, 1.5, "value: must be integer, not number"),
        (int, "1_000", "value: must be integer, not string"),
        (float, "NaN", "value: must be number, not string"),
        (str, 5, "value: must be string, not integer"),
        (int | None, "null", "value: must be integer, not string; or must be null, not string"),
        (Literal[1], True, "value: must be integer, not boolean"),
        (Literal["ab", "AB"], "Ab", 'value: must be one of ["ab","AB"]'),
        (datetime.date, 86400, "value: must be string, not integer"),
        (set[int], [1, 1], "value: must satisfy uniqueItems: true"),
        (tuple[int, str], ["a", 1], "value.0: must be integer, not string"),
        (list[int], "[1, 2", "value: must be array, not string"),
        (Annotated[int, Field(le=5)], "6", "value: must satisfy maximum: 5"),
        (Annotated[int, Field(json_schema_extra={"maximum": 5})], 6, "value: must satisfy maximum: 5"),
        (Annotated[str, Field(pattern=r"^\bx")], "y", "value: String should match pattern"),
    ],
)
def test_invalid_input_is_rejected_with_its_path(hint, sent, problem):
    received, result = call_with_value(hint, sent)
    assert received == [] and result["is_error"]
    assert problem in result["content"]


@pytest.mark.parametrize(
    ("hint", "remedy"),
    [
        (Iterable[int], "Use a list"),
        (type[int] | None, "JSON has no classes"),
        (enum.Enum("Pair", {"A": (1, 2)}), "values of Pair are not JSON"),
        (enum.Enum("Price", {"A": Decimal(1)}), "values of Price are not JSON"),
        (AliasPathModel, "AliasPath"),
        (Since | CustomInit, "CustomInit has its own __init__"),
        (UnionHolder, "UnionHolder has its own __init__"),
        (Annotated[str, Field(pattern="(?!x)a(")], "invalid pattern"),
    ],
)
def test_unsupported_type_is_rejected_at_definition(hint, remedy):
    with pytest.raises(ToolDefinitionError, match=f"parameter 'value'.*{remedy}"):
        tool(make_handler(hint))


def test_a_bound_on_a_date_is_sent():
    schema = tool(make_handler(Annotated[datetime.date, Field(ge=DAY, description="When.")])).definition()[
        "input_schema"
    ]
    assert schema["properties"]["value"]["description"] == 'When.\n\nMust also satisfy: {"formatMinimum":"2027-01-04"}'


def test_kwargs_cannot_override_an_aliased_parameter():
    def handler(sender: Annotated[str, Field(alias="from")] = "", **more: str) -> None: ...

    assert call_once(handler, {"sender": "x"})[0]["content"].endswith("sender: is not a known key")


def test_an_error_does_not_echo_a_large_input():
    _, result = call_with_value(list[Job], [{"k" * 5000: "v" * 5000}] * 50)
    assert len(result["content"]) < 1500 and result["content"].endswith("and 40 more")


def test_invalid_deep_recursive_union_is_rejected():
    value = "wrong"
    for _ in range(40):
        value = {"below": value}
    assert call_with_value(Tree, value)[1]["is_error"]


def call_schema_tool(schema, input):
    received = []
    result, definition = call_once(Tool.from_schema("foreign", "", schema, received.append), input)
    return received, result["content"], definition


def make_object_schema(**properties):
    return {"type": "object", "properties": properties}


def test_a_schema_tool_gets_the_validated_dict():
    schema = make_object_schema(n={"type": "integer", "maximum": 5}, mode={"enum": ["fast"]})
    assert call_schema_tool(schema, {"n": "5", "mode": "FAST"})[0] == [{"n": 5, "mode": "fast"}]
    received, content, definition = call_schema_tool(schema, {"n": 6})
    assert (received, definition["strict"]) == ([], True)
    assert content.endswith("n: must satisfy maximum: 5")


def test_a_schema_tool_can_take_the_context():
    def handler(ctx: Context, input: dict) -> list:
        return [bool(ctx.run_id), input]

    target = Tool.from_schema("foreign", "", make_object_schema(n={"type": "integer"}), handler, lock=lambda n: n)
    assert call_once(target, {"n": 1})[0]["content"] == '[true,{"n":1}]'


def test_draft_4_keywords_are_enforced():
    number = {"type": "number", "maximum": 5, "exclusiveMaximum": True}
    pair = {"type": "array", "items": [{"type": "string"}, {"type": "integer"}], "additionalItems": False}
    schema = {"$schema": "http://json-schema.org/draft-04/schema#", **make_object_schema(n=number, pair=pair)}
    assert call_schema_tool(schema, {"n": 4, "pair": ["a", 1]})[0] == [{"n": 4, "pair": ["a", 1]}]
    assert call_schema_tool(schema, {"n": 5})[0] == call_schema_tool(schema, {"pair": [1, "a"]})[0] == []


def test_a_union_at_the_root_is_flattened_and_still_enforced():
    by_id = {**make_object_schema(id={"type": "integer"}), "required": ["id"], "additionalProperties": False}
    by_name = {**make_object_schema(name={"type": "string"}), "required": ["name"], "additionalProperties": False}
    schema = {"oneOf": [{"$ref": "#/definitions/by id"}, by_name], "definitions": {"by id": by_id}}
    received, _, definition = call_schema_tool(schema, {"name": "a"})
    assert received == [{"name": "a"}]
    assert list(definition["input_schema"]["properties"]) == ["id", "name"]
    assert call_schema_tool(schema, {"id": 1, "name": "a"})[0] == call_schema_tool(schema, {})[0] == []


def test_invalid_keys_are_renamed_for_the_model_only():
    schema = {
        **make_object_schema(**{"filter[name]": make_object_schema(**{"$top": {"type": "integer"}})}),
        "required": ["filter[name]"],
    }
    assert call_schema_tool(schema, {"filter_name_": {"_top": 1}})[0] == [{"filter[name]": {"$top": 1}}]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (make_object_schema(a={"$ref": "http://127.0.0.1:1/a.json"}), "never fetched"),
        (make_object_schema(a={"$ref": "#/$defs/missing"}), "has no target"),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"$ref": "#"}}}, "cyclic"),
        ({"type": "string"}, "must be an object"),
        ({"anyOf": [{"type": "string"}]}, "must be an object"),
        (make_object_schema(a={"type": "text"}), "not valid at properties/a/type"),
        (make_object_schema(a={"maximum": float("inf")}), "finite JSON"),
        (make_object_schema(a={"pattern": "("}), "not valid at the pattern"),
        (True, "JSON object"),
    ],
)
def test_invalid_schema_error_names_the_tool(schema, message):
    with pytest.raises(ToolDefinitionError, match=f"'foreign'.*{message}"):
        Tool.from_schema("foreign", "", schema, print)


INTEGER = {"type": "integer"}
CONDITIONAL_SCHEMA = {
    "if": make_object_schema(kind={"const": "a"}),
    "then": {**make_object_schema(**{"x y": INTEGER}), "required": ["x y"]},
}


def make_string_schema(**keywords):
    return make_object_schema(a={"type": "string", **keywords})


@pytest.mark.parametrize(
    ("schema", "sent", "expected"),
    [
        (make_string_schema(pattern=r"^\p{L}+$"), {"a": "é"}, None),
        (make_string_schema(pattern=r"^(?!x)\w"), {"a": "y"}, None),
        (make_string_schema(pattern=r"^\<a\>$"), {"a": "<a>"}, None),
        (make_string_schema(format="date"), {"a": "2027-01-04"}, None),
        (make_object_schema(a={"multipleOf": 0.01}), {"a": 19.99}, None),
        (make_object_schema(a={"uniqueItems": True}), {"a": [1, True, [0], [False], {"a": 1}, {"a": True}]}, None),
        (types.MappingProxyType(make_object_schema(a=INTEGER)), {"a": 1}, None),
        ({"patternProperties": {"^x-": INTEGER}}, {"x-a": "1", "zip": "12345"}, {"x-a": 1, "zip": "12345"}),
        ({**make_object_schema(kind={}), **CONDITIONAL_SCHEMA}, {"kind": "a", "x_y": 1}, {"kind": "a", "x y": 1}),
    ],
)
def test_schema_tool_accepts_valid_input(schema, sent, expected):
    assert call_schema_tool(schema, sent)[0] == [expected or sent]


@pytest.mark.parametrize(
    ("schema", "sent", "problem"),
    [
        (make_string_schema(pattern="^[a-z]+$"), {"a": "abc\n"}, "a: must satisfy pattern"),
        (make_string_schema(pattern=r"^(\w+\s?)*$"), {"a": "a" * 200 + "!"}, "a: must satisfy pattern"),
        (
            {"patternProperties": {"^(a+)+$": {}}, "additionalProperties": False},
            {"a" * 50 + "!": 1},
            "is not a known key",
        ),
        (make_string_schema(format="date"), {"a": "junk"}, "a: must satisfy format"),
        (make_object_schema(a={"multipleOf": 0.01}), {"a": 19.991}, "a: must satisfy multipleOf"),
        (
            make_object_schema(a={"uniqueItems": True}),
            {"a": [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]},
            "a: must satisfy uniqueItems",
        ),
        (
            make_object_schema(b={"anyOf": [{"type": "null"}, make_string_schema(maxLength=1)]}),
            {"b": {"a": "xx"}},
            "b.a: must satisfy maxLength",
        ),
        (make_object_schema(**{"$top": INTEGER}), {"_top": 1, "$top": 2}, "_top: is also present"),
        (make_object_schema(**{"$top": INTEGER}), {"_top": "x"}, "_top: must be integer"),
        ({**make_object_schema(**{"$top": INTEGER}), "required": ["$top"]}, {}, "_top: is required"),
        (
            {"$schema": "https://json-schema.org/draft-07/schema#", "dependencies": {"a": ["b"]}},
            {"a": 1},
            '"b" is a required',
        ),
    ],
)
def test_schema_tool_rejects_invalid_input(schema, sent, problem):
    received, content, _ = call_schema_tool(schema, sent)
    assert received == [] and problem in content


@pytest.mark.parametrize(("leaf", "valid"), [("leaf", True), (1.5, False)])
def test_deep_recursive_schema_union_terminates(leaf, valid):
    """At a cost of options ** depth this would not terminate."""
    options = [make_object_schema(below={"$ref": "#/$defs/node"}, op={"const": op}) for op in ("and", "or", "not")]
    schema = {
        **make_object_schema(below={"$ref": "#/$defs/node"}),
        "$defs": {"node": {"oneOf": [*options, {"type": "string"}]}},
    }
    value = leaf
    for _ in range(40):
        value = {"op": "not", "below": value}
    assert call_schema_tool(schema, value)[0] == ([value] if valid else [])


def test_unique_items_check_is_not_quadratic():
    """A quadratic comparison would exceed the test timeout."""
    received, _ = call_with_value(set[Point], [{"x": x} for x in range(20_000)])
    assert len(received[0]) == 20_000


async def get_last_preview(target, value):
    agent, _ = make_agent(Call(target.name, {"value": value}), "Done.", tools=[target])
    return filter_events(events.ToolInputDelta, (await collect_events(agent.stream("Go.")))[0])[-1]


T = TypeVar("T")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "hint",
    [
        TypeAliasType("Rows", list[T], type_params=(T,))[Point],
        RootModel[list[Point]],
        NewType("Points", list[Point]),
        list[int] | list[Point],
    ],
)
async def test_previewed_items_have_their_declared_type(hint):
    assert (await get_last_preview(tool(make_handler(hint, [])), [{"x": 1}])).finished_items("value") == [Point(x=1)]


@pytest.mark.anyio
async def test_schema_tool_preview_is_checked_against_its_pattern():
    target = Tool.from_schema(
        "foreign", "", make_object_schema(value={"type": "array", "items": {"pattern": "^a+$"}}), len
    )
    assert (await get_last_preview(target, ["aa", "../etc"])).finished_items("value") == ["aa", None]
