"""Patterns have JavaScript's semantics, and no schema makes validation take exponential time."""

import dataclasses
import datetime
import re
import string
from typing import Annotated, Literal, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints
from support import make_agent

from callstream import Tool, ToolDefinitionError, ToolError, tool


def make_schema_input(value_schema, **keywords):
    return Tool.from_schema("target", "", {"properties": {"value": value_schema}, **keywords}, print).input_schema


def make_typed_input(hint):
    def target(value): ...

    target.__annotations__ = {"value": hint}
    return tool(target).input_schema


def is_accepted(input_schema, value):
    try:
        input_schema.validate({"value": value})
    except ToolError:
        return False
    return True


@pytest.mark.parametrize("prefix", ["", "(?!_)"], ids=["linear", "backtracking"])
@pytest.mark.parametrize(
    ("pattern", "matching_text", "other_text"),
    [
        (r"^\d+$", "12", "\u0661"),
        (r"^[\d]+$", "12", "\u0661"),
        (r"^[^\D]+$", "12", "\u0661"),
        (r"^\w+$", "a_1", "é"),
        (r"^[\W]$", "é", "a"),
        (r"^\s$", "\ufeff", "\x1c"),
        (r"^a$", "a", "a\n"),
        (r"^a.$", "ab", "a\r"),
        (r"^[$.]$", "$", "a"),
        (r"a\b", "aé", "ab"),
        (r"^\p{L}+$", "é", "1"),
        (r"^[^\p{Cc}]+$", "a b", "a\x00"),
        (r"^\ud83d\ude00{2}$", "😀😀", "😀"),
        (r"^[^]$", "\n", ""),
        (r"^\u{1F600}\cJ$", "😀\n", "u"),
        (r"^(?<x>[ab])\k<x>$", "aa", "ab"),
        (r"^[\w-.]+$", "a-.", "/"),
        (r"^\<a\>$", "<a>", "a"),
        (r"^{id}$", "{id}", "id"),
        (r"^(?P<x>[[:alpha:]])\Z", "a", "1"),
    ],
)
def test_schema_pattern_has_javascript_semantics(prefix, pattern, matching_text, other_text):
    value_input = make_schema_input({"pattern": prefix + pattern})
    assert is_accepted(value_input, matching_text) and not is_accepted(value_input, other_text)


@pytest.mark.parametrize(
    ("hint", "matching_text", "other_text"),
    [
        (Annotated[str, Field(pattern=r"^\d+$")], "12", "\u0661"),
        (Annotated[str, Field(pattern=r"^\p{L}+$")], "é", "1"),
        (Annotated[str, Field(pattern=re.compile(r"^(?!0)\d+$"))], "12", "12\n"),
        (Annotated[str, Field(pattern=re.compile(r"^(?!b)[a-z]$", re.IGNORECASE))], "A", "B"),
        (Annotated[str, Field(pattern=re.compile(r"^a$", re.MULTILINE))], "b\na\nc", "ba"),
        (Annotated[str, StringConstraints(pattern=r"^[A-Z]$", strip_whitespace=True, to_lower=True)], " A ", "a"),
        (Annotated[str, Field(pattern=r"^\d$"), BeforeValidator(str.strip)], " 1", " \u0661"),
    ],
)
def test_typed_pattern_has_javascript_semantics(hint, matching_text, other_text):
    class Wrapper(BaseModel):
        text: hint

    value_input = make_typed_input(Wrapper)
    assert value_input.validate({"value": {"text": matching_text}}) == {"value": Wrapper(text=matching_text)}
    with pytest.raises(ToolError, match=r"value\.text: String should match pattern"):
        value_input.validate({"value": {"text": other_text}})


def test_typed_pattern_with_lookahead_can_be_a_string():
    hint = Annotated[str, Field(pattern=r"^(?!x)\p{L}\d$")]

    class Item(TypedDict):
        code: hint

    for value_hint, wrap in [(hint, str), (list[Item] | None, lambda text: [{"code": text}])]:
        value_input = make_typed_input(value_hint)
        assert is_accepted(value_input, wrap("é1")) and not is_accepted(value_input, wrap("x1"))
        assert value_input.validate_part("value", wrap("é1"), is_item=False) == wrap("é1")
        assert value_input.resolve({"value": wrap("é1")}).arguments == {"value": wrap("é1")}


def test_typed_answer_pattern_with_lookahead_can_be_a_string():
    @dataclasses.dataclass
    class Answer:
        code: Annotated[str, Field(pattern="^(?!x)")]

    agent, _ = make_agent('{"code": "x"}', '{"code": "y"}', output=Answer)
    assert agent.run_sync("Go.").output == Answer("y")


CATASTROPHIC = r"^(?!_)(a|a)*(?=b)"


@pytest.mark.parametrize(
    "make_input",
    [
        lambda: make_schema_input({"items": {"not": {"pattern": CATASTROPHIC}}}),
        lambda: make_typed_input(list[Annotated[str, Field(pattern=re.compile(CATASTROPHIC))]]),
    ],
    ids=["schema", "typed"],
)
def test_backtracking_shares_one_timeout_and_fails_closed(make_input):
    with pytest.raises(ToolError, match="timed out"):
        make_input().validate({"value": ["a" * 60] * 1000})


def test_lookahead_accepts_a_long_string():
    assert is_accepted(make_schema_input({"pattern": r"^(?:(?!\.\.).)*$"}), "a." * 100_000)


def test_pattern_properties_with_lookahead():
    value_input = make_schema_input({"patternProperties": {r"^(?!_)\w+$": {}}, "additionalProperties": False})
    assert is_accepted(value_input, {"a": 1}) and not is_accepted(value_input, {"_a": 1})
    value_input = make_schema_input({"patternProperties": {"^(?!_)": {"minimum": 1}, "^(?!-)": {"maximum": 1}}})
    for key in (string.punctuation + "\né", ""):
        assert [is_accepted(value_input, {key: number}) for number in range(3)] == [False, True, False]


def test_nested_repetition_counts_are_rejected():
    with pytest.raises(ToolDefinitionError, match="repetitions expand"):
        make_schema_input({"pattern": "(?!b)((a{1000}){1000}){1000}"})


@pytest.mark.parametrize(
    ("make_input", "may_block"),
    [
        (lambda: make_schema_input({"pattern": "^a+$"}), False),
        (lambda: make_schema_input({"pattern": "^(?!a)"}), True),
        (lambda: make_typed_input(list[Annotated[str, Field(pattern="^a+$")]] | datetime.date), False),
        (lambda: make_typed_input(Annotated[str, Field(pattern=re.compile("^(?!a)"))]), True),
        (lambda: make_typed_input(list[Annotated[int, AfterValidator(abs)]]), True),
        (lambda: make_typed_input(Annotated[float, Field(default_factory=lambda: 1.0)]), True),
    ],
)
def test_may_block_only_with_user_code_or_backtracking(make_input, may_block):
    assert make_input().may_block is may_block


class Negation(BaseModel):
    operand: Expression
    op: Literal["not"] = "not"


class Absolute(BaseModel):
    operand: Expression
    op: Literal["abs"] = "abs"


class Day(BaseModel):
    model_config = ConfigDict(strict=True)
    day: datetime.date


type Expression = Negation | Absolute | Day


def nest_value(value, **keys):
    for _ in range(90):
        value = {"operand": value, **keys}
    return value


@pytest.mark.parametrize(("keys", "cls"), [({"op": "abs"}, Absolute), ({}, Negation)])
def test_typed_recursive_union_needs_no_discriminator(keys, cls):
    value_input = make_typed_input(Expression)
    node = value_input.resolve({"value": nest_value({"day": "2030-01-31"}, **keys)}).arguments["value"]
    for _ in range(90):
        assert type(node) is cls
        node = node.operand
    assert node == Day(day=datetime.date(2030, 1, 31))
    assert not is_accepted(value_input, nest_value({"day": "2030-02-31"}, **keys))
    with pytest.raises(ToolError, match="day: Input should be a valid date"):
        value_input.validate({"value": {"operand": {"day": "2030-02-31"}, **keys}})


@pytest.mark.parametrize("combinator", ["anyOf", "oneOf", "allOf"])
@pytest.mark.parametrize(("leaf", "is_valid"), [(1, True), ("1", True), (-1, False), (3, False)])
def test_recursive_schema_is_not_exponential(combinator, leaf, is_valid):
    reference = {"$ref": "#/$defs/node"}
    members = [{"properties": {"operand": reference}, "required": [key]} for key in ("a", "b", "operand")]
    count = {"type": "integer", "minimum": 0, "not": {"const": 3}}
    keys = {"a": 1, "b": 1} if combinator == "allOf" else {}
    if combinator == "allOf":
        node = {"allOf": [*members[:2], {"properties": {"count": count}}]}
    else:
        node = {combinator: [*members, {"properties": {"count": count}, "required": ["count"]}]}
    value_input = make_schema_input(reference, **{"$defs": {"node": node}})
    assert is_accepted(value_input, nest_value({"count": leaf, **keys}, **keys)) is is_valid


def test_key_pattern_times_out():
    with pytest.raises(ToolError, match="timed out"):
        make_schema_input({"patternProperties": {CATASTROPHIC: False}}).validate({"value": {"a" * 60: 1}})
