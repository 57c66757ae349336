"""For generated types: a valid value is valid for the schema that we send, and reaches the handler equal."""

import dataclasses
import datetime
import decimal
import enum
import itertools
import pathlib
import uuid
from typing import Annotated, Literal, TypedDict

import jsonschema_rs
import pydantic
from hypothesis import given, settings
from hypothesis import strategies as st
from support import call_once

Color = enum.Enum("Color", {"RED": "red", "ALSO": "Red"})
Level = enum.IntEnum("Level", {"LOW": 1, "HIGH": 2})
TEXT = st.text(st.characters(codec="utf-8"), max_size=5)
NAMES = (f"Generated{n}" for n in itertools.count())

# Each entry is a type and a strategy for its values.
HASHABLE = [
    (int, st.integers()),
    (str, TEXT),
    (bool, st.booleans()),
    (float, st.floats(allow_nan=False, allow_infinity=False)),
    (Color, st.sampled_from(Color)),
    (Level, st.sampled_from(Level)),
    (Literal["a", 2, None, True], st.sampled_from(["a", 2, None, True])),
    (datetime.date, st.dates()),
    (datetime.datetime, st.datetimes(timezones=st.just(datetime.UTC))),
    (datetime.timedelta, st.timedeltas(datetime.timedelta(days=-99), datetime.timedelta(days=99))),
    (uuid.UUID, st.uuids()),
    (decimal.Decimal, st.decimals(-1000, 1000, places=3)),
    (pathlib.Path, st.sampled_from([pathlib.Path("a/b"), pathlib.Path("/ü")])),
    (Annotated[int, pydantic.Field(ge=1, le=9)], st.integers(1, 9)),
    (Annotated[str, pydantic.Field(min_length=1)], TEXT.filter(bool)),
    (int | str, st.integers() | TEXT),
]


def make_record_case(make_class, a, b):
    cls = make_class(a[0], b[0])
    return cls, st.builds(lambda first, second: cls(first=first, second=second), a[1], b[1])


def make_model(a, b):
    return pydantic.create_model(next(NAMES), first=(a, ...), second=(b, ...))


def make_dataclass(a, b):
    return dataclasses.make_dataclass(next(NAMES), [("first", a), ("second", b)])


def make_typed_dict(a, b):
    return TypedDict(next(NAMES), {"first": a, "second": b})


def make_tagged_union_case(a, b):
    left, right = (
        make_record_case(make_model, (Literal["l"], st.just("l")), a),
        make_record_case(make_model, (Literal["r"], st.just("r")), b),
    )
    return Annotated[left[0] | right[0], pydantic.Field(discriminator="first")], left[1] | right[1]


def make_compound_strategy(inner):
    return st.one_of(
        inner.map(lambda t: (list[t[0]], st.lists(t[1], max_size=3))),
        inner.map(lambda t: (t[0] | None, st.none() | t[1])),
        inner.map(lambda t: (dict[str, t[0]], st.dictionaries(TEXT, t[1], max_size=3))),
        inner.map(lambda t: (tuple[t[0], ...], st.lists(t[1], max_size=3).map(tuple))),
        st.sampled_from(HASHABLE).map(lambda t: (set[t[0]], st.sets(t[1], max_size=2))),
        st.builds(lambda a, b: (tuple[a[0], b[0]], st.tuples(a[1], b[1])), inner, inner),
        st.builds(make_record_case, st.sampled_from([make_model, make_dataclass, make_typed_dict]), inner, inner),
        st.builds(make_tagged_union_case, inner, inner),
    )


@settings(max_examples=300)
@given(st.recursive(st.sampled_from(HASHABLE), make_compound_strategy, max_leaves=6), st.data())
def test_valid_value_matches_the_sent_schema_and_round_trips(case, data):
    hint, values = case
    value, received = data.draw(values), []

    def handler(value):
        received.append(value)

    handler.__annotations__ = {"value": hint}
    input = {"value": pydantic.TypeAdapter(hint).dump_python(value, mode="json")}
    result, definition = call_once(handler, input)

    jsonschema_rs.validate(definition["input_schema"], input)
    assert received == [value], result
    assert definition.get("strict", False) == ("additionalProperties': {" not in str(definition))
