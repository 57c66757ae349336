"""A strict schema offers no value that validation rejects, unless its description states the constraint."""

import datetime
import json
import random
from typing import Annotated, Literal

import jsonschema_rs
from pydantic import BaseModel, Field, NaiveDatetime

from callstream import Tool, tool

SCALARS = {"null": [None], "boolean": [True, False], "integer": [0, 7], "number": [0, 1.5], "string": ["", "abc"]}
VALUES = [value for values in SCALARS.values() for value in values]


def generate_schema(rng, definitions, depth):
    def generate_child():
        return generate_schema(rng, definitions, depth - 1)

    def generate_reference():
        child = generate_child()
        definitions[name := f"d{len(definitions)}"] = child
        return {"$ref": f"#/$defs/{name}"}

    generators = [
        lambda: {"type": rng.choice(list(SCALARS))},
        lambda: {"type": rng.sample(list(SCALARS), 3)},
        lambda: {"enum": rng.sample(VALUES, 4)},
        lambda: {"const": rng.choice(VALUES)},
    ]
    if depth:
        generators += [
            lambda: {"anyOf": [generate_child(), generate_child()]},
            lambda: {"oneOf": [generate_child(), generate_child()]},
            lambda: {"allOf": [generate_child() for _ in range(rng.randint(1, 2))]},
            lambda: {"type": "array", "items": generate_child()},
            lambda: {"type": "array", "items": [generate_child()], "additionalItems": False},
            lambda: {"type": "object", "properties": {rng.choice("ab"): generate_child()}},
            lambda: {"type": "object", "properties": {"a": generate_child()}, "required": ["a"]},
            generate_reference,
        ]
    modifiers = [{"nullable": True}, {"minLength": 1}, {"minimum": 1}, {"not": {"type": "null"}}, *[{}] * 8]
    schema = dict(rng.choice(modifiers))
    for generate in rng.sample(generators, rng.choice([1, 1, 2])):
        schema |= generate()
    return schema


def generate_value(rng, root, schema, notes):
    """Return a value of the strict `schema`, and collect the notes that apply to its non-enumerated parts."""
    if "$ref" in schema:
        value = generate_value(rng, root, root["$defs"][schema["$ref"].rpartition("/")[2]], notes)
    elif "anyOf" in schema:
        value = generate_value(rng, root, rng.choice(schema["anyOf"]), notes)
    elif "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    elif schema["type"] == "array":
        value = [generate_value(rng, root, schema["items"], notes) for _ in range(rng.randint(0, 2))]
    elif schema["type"] == "object":
        keys = [key for key in schema["properties"] if key in schema["required"] or rng.random() < 0.7]
        value = {key: generate_value(rng, root, schema["properties"][key], notes) for key in keys}
    else:
        value = rng.choice(SCALARS[schema["type"]])
    if value is not None and not isinstance(value, bool):
        notes += [json.loads(note) for note in schema.get("description", "").split("Must also satisfy: ")[1:]]
    return value


def test_strict_schema_offers_only_valid_values():
    checked_count = 0
    for seed in range(1500):
        rng, definitions = random.Random(seed), {}
        schema = {"properties": {"value": generate_schema(rng, definitions, 2)}, "$defs": definitions}
        target = Tool.from_schema("target", "", schema | {"required": ["value"]}, print)
        if target.not_strict_because:
            continue
        strict = target.definition()["input_schema"]
        for _ in range(6):
            value = generate_value(rng, strict, strict, notes := [])
            if not notes:
                checked_count += 1
                assert target.input_schema.validate(value) == value, seed
    assert checked_count > 3000


def test_enum_values_that_violate_a_sibling_constraint_are_not_offered():
    schema = {"properties": {"value": {"enum": ["a", "abc", None], "type": "string", "maxLength": 2}}}
    strict = Tool.from_schema("target", "", schema, print).definition()["input_schema"]
    assert strict["properties"]["value"]["enum"] == ["a"]


def test_strict_schema_requires_a_discriminator_that_has_a_default():
    class Cat(BaseModel):
        kind: Literal["cat"] = "cat"

    class Dog(BaseModel):
        kind: Literal["dog"] = "dog"

    @tool
    def adopt(pet: Annotated[Cat | Dog, Field(discriminator="kind")]): ...

    strict = adopt.definition()["input_schema"]
    assert not jsonschema_rs.is_valid(strict, {"pet": {}}) and "Must also" not in str(strict)


def test_strict_schema_allows_a_naive_datetime():
    @tool
    def schedule(start: NaiveDatetime): ...

    value = {"start": "2030-01-31T09:00:00"}
    assert jsonschema_rs.is_valid(schedule.definition()["input_schema"], value, validate_formats=True)
    assert schedule.input_schema.validate(value) == {"start": datetime.datetime(2030, 1, 31, 9)}
