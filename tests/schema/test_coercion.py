"""The coercer's fast path gives the same result as its full traversal."""

import random

from callstream._schema.coercion import SchemaCoercer, SchemaContext

SCALARS = [None, True, 0, 2.0, 2.5, "a", "A", "1", "true", "[1]"]
LEAF_SCHEMAS = [True, False, {"enum": ["a", 0]}, {"type": "integer", "minimum": 1}, {"$ref": "#/$defs/node"}]
LEAF_SCHEMAS += [{"type": name} for name in ("string", "integer", "number", "boolean", "object", "array")]


def make_schema(generator, depth):
    if not depth:
        return generator.choice(LEAF_SCHEMAS)
    first, second = (make_schema(generator, generator.randrange(depth)) for _ in range(2))
    return generator.choice(
        [
            {"type": "object", "properties": {"a": first, "b": second}, "required": ["a"]},
            {"properties": {"a": first}, "additionalProperties": second},
            {"type": "object", "additionalProperties": first, "maxProperties": 1},
            {"type": "array", "items": first, "minItems": 1},
            {"prefixItems": [first], "items": second},
            {"anyOf": [first, {"type": "null"}]},
            {"anyOf": [first, second]},
            {"allOf": [first], "properties": {"b": second}},
        ]
    )


def make_value(generator, depth):
    if not depth:
        return generator.choice(SCALARS)
    items = [make_value(generator, generator.randrange(depth)) for _ in range(generator.randrange(3))]
    return generator.choice([items, dict(zip("ab", items, strict=False))])


def test_fast_path_agrees_with_the_full_traversal(monkeypatch):
    generator, cases = random.Random(0), []
    for _ in range(300):
        node = {"type": "object", "properties": {"a": make_schema(generator, 1)}}
        schema = {**make_schema(generator, 3), "$defs": {"node": node}}
        coercer = SchemaCoercer(schema, SchemaContext(schema, {}, None))
        cases += [(coercer, make_value(generator, 3)) for _ in range(20)]
    results = [coercer.coerce_value(value) for coercer, value in cases]
    assert sum(not result.problems for result in results) > 1000
    monkeypatch.setattr(SchemaCoercer, "_matches_exactly", lambda self, value: False)
    for (coercer, value), result in zip(cases, results, strict=True):
        assert repr(coercer.coerce_value(value)[:2]) == repr(result[:2])
