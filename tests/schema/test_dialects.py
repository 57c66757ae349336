"""Schemas as servers publish them: mixed drafts, OpenAPI keywords, identifiers and anchors."""

import contextlib

import jsonschema_rs
import pytest
from support import call_once

from callstream import Tool, ToolDefinitionError, ToolError

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def make_object(value_schema, **keywords):
    return {"type": "object", "properties": {"value": value_schema}, **keywords}


@pytest.mark.parametrize(
    ("schema", "valid_value", "invalid_value"),
    [
        (make_object({**INTEGER, "minimum": 0, "exclusiveMinimum": True}), 1, 0),
        (make_object({**INTEGER, "maximum": 5, "exclusiveMaximum": False}, **DRAFT_7), 5, 6),
        (make_object({"type": "array", "items": [STRING, INTEGER], "additionalItems": False}), ["a", 1], ["a", 1, 1]),
        (make_object({"type": "array", "prefixItems": [INTEGER]}, **DRAFT_7), [1], [None]),
        (make_object({**STRING, "nullable": True}), None, 1),
        (make_object({**STRING, "nullable": False}), "a", None),
        (make_object({**STRING, "enum": ["a"], "nullable": True}), None, "b"),
        (make_object({"allOf": [{"$ref": "#/$defs/a"}], "nullable": True}, **{"$defs": {"a": STRING}}), None, 1),
        (make_object({"$ref": "#/definitions/a", "nullable": True}, definitions={"a": STRING}, **DRAFT_7), None, 1),
        (make_object({"$ref": "#/definitions/a", "maxLength": 1}, definitions={"a": STRING}, **DRAFT_7), "ab", 1),
        (make_object({"$ref": "#/definitions/a", "maxLength": 1}, definitions={"a": STRING}), "a", "ab"),
        (make_object({"dependencies": {"a": ["b"]}}), {"a": 1, "b": 1}, {"a": 1}),
        (make_object({"dependencies": {"a": {"required": ["b"]}}}), {"b": 1}, {"a": 1}),
        (make_object({"$ref": "#name"}, definitions={"a": {"$id": "#name", **STRING}}), "a", 1),
        (make_object({"$ref": "#name"}, definitions={"a": {"id": "#name", **STRING}}), "a", 1),
        (make_object({"$ref": "#name"}, definitions={"a": {"$anchor": "name", **STRING}}), "a", 1),
        (make_object({"$dynamicRef": "#name"}, definitions={"a": {"$dynamicAnchor": "name", **STRING}}), "a", 1),
        (make_object({"$ref": "Name"}, definitions={"a": {"$id": "Name", **STRING}}), "a", 1),
        (make_object({"$ref": "urn:x:y#/definitions/a"}, definitions={"a": STRING}, **{"$id": "urn:x:y"}), "a", 1),
        (
            make_object(
                {"$id": "inner.json", "$ref": "#/definitions/a", "definitions": {"a": STRING}},
                definitions={"a": INTEGER},
                **{"$id": "https://example.com/root.json"},
            ),
            "a",
            1,
        ),
        (
            make_object(
                {"$ref": "#/components/a"}, components={"a": {"items": {"$ref": "#/components/b"}}, "b": STRING}
            ),
            ["a"],
            [1],
        ),
        (make_object({"anyOf": [{"$ref": "#"}, INTEGER]}), {"value": 1}, {"value": None}),
        (make_object({**STRING, "anyOf": [STRING, {"type": "null"}]}), "a", None),
        (make_object(make_object({**STRING, "required": True})), {"value": "a"}, {}),
        (make_object({**STRING, "description": None, "examples": "a"}, required=["value", "value"]), "a", 1),
        (make_object({**STRING, "format": "date-time"}), "2030-01-31T09:00:00+01:00", "tomorrow"),
        (make_object({**STRING, "format": "uri"}), "https://example.com/a", "not a uri"),
        (make_object({**STRING, "format": "uri"}), "https://de.wikipedia.org/wiki/Köln?f[a]=b|c", "wikipedia.org"),
        (make_object({**STRING, "format": "date-time"}), "2030-01-31T09:00:00", "2030-13-01T09:00:00Z"),
        (make_object({**STRING, "format": "time"}), "09:00", "25:00"),
        (make_object({**STRING, "format": "email"}), "jörg@müller.de", "jörg"),
        (make_object({**STRING, "format": "hostname"}), "_dmarc.example.com.", "a b"),
        (make_object({"type": "object", "properties": [], "additionalProperties": []}), {"a": 1}, 1),
        (make_object({"type": ["integer", "integer", None]}), None, "a"),
        (
            make_object(
                {
                    "oneOf": [{"properties": {"kind": STRING, name: STRING}} for name in ("purr", "bark")],
                    "discriminator": {"propertyName": "kind"},
                }
            ),
            {"kind": "Cat", "purr": "loud"},
            {"kind": []},
        ),
        (make_object({**STRING, "format": "duration"}), "PT1H1.5S", "PT"),
        (make_object({**STRING, "format": "x-custom"}), "anything", 1),
    ],
)
def test_published_schema_is_sent_as_draft_2020_and_enforced(schema, valid_value, invalid_value):
    received = []
    target = Tool.from_schema("target", "", schema, received.append)
    assert call_once(target, {"value": invalid_value})[0]["is_error"]
    call_once(target, {"value": valid_value})
    assert received == [{"value": valid_value}]
    for strict in (True, False):
        jsonschema_rs.validate(target.definition(strict=strict)["input_schema"], {"value": valid_value})


def test_references_that_multiply_are_rejected():
    definitions = {str(index): {"allOf": [{"$ref": f"#/$defs/{index + 1}"}] * 2} for index in range(60)}
    with pytest.raises(ToolDefinitionError, match="more than 10000 subschemas"):
        Tool.from_schema("target", "", {"$ref": "#/$defs/0", "$defs": definitions | {"60": {}}}, print)


KEYWORDS = ["$id", "id", "$ref", "$dynamicRef", "$anchor", "$defs", "definitions", "$schema", "type", "enum", "const"]
KEYWORDS += ["allOf", "anyOf", "oneOf", "not", "if", "then", "else", "nullable", "default", "examples", "description"]
KEYWORDS += ["properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"]
KEYWORDS += ["required", "dependencies", "dependentRequired", "dependentSchemas", "items", "prefixItems", "contains"]
KEYWORDS += ["additionalItems", "minItems", "maxItems", "uniqueItems", "minimum", "exclusiveMinimum", "multipleOf"]
KEYWORDS += ["pattern", "format", "maxLength", "contentSchema", "x-custom"]
MALFORMED = {"prefixItems": 1}
VALUES = [None, True, -1, 0, 1.5, "string", "(", "a#b", "//[", [], ["a"], ["a", "a"], [{}], [MALFORMED], {}, MALFORMED]
VALUES += [{"a": MALFORMED}, {"a": ["b"]}, [[]], [True], {"$ref": "#"}]


def test_any_keyword_value_gives_a_definition_error_or_a_valid_schema():
    accepted_count = 0
    for node in ({keyword: value} for keyword in KEYWORDS for value in VALUES):
        for schema in (node, make_object(node)):
            with contextlib.suppress(ToolDefinitionError):
                target = Tool.from_schema("target", "", schema, print)
                assert jsonschema_rs.meta.is_valid(target.definition(strict=False)["input_schema"]), schema
                accepted_count += 1
                with contextlib.suppress(ToolError):
                    target.input_schema.resolve({"value": {"a": [1]}})
    assert accepted_count > len(KEYWORDS)
