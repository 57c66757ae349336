"""Apply the `default` keywords of a schema to a valid value."""

from typing import Any

from .._json import Json
from .normalization import get_declared_types, get_type_name, inline_references, resolve_pointer


def fill_defaults(root: Json, value: Any, original_keys: dict[str, str]) -> Any:
    """Return `value` with the `default` of each absent property, at any depth."""

    def expand_schemas(schemas: list[Any], value: Any) -> list[Json]:
        """Add the schemas that apply to the same value. A union's option applies if no other has the value's type."""
        expanded: dict[int, Json] = {}
        for schema in schemas:
            if isinstance(schema, dict) and id(schema) not in expanded:
                expanded[id(schema)] = schema
                schemas += schema.get("allOf", ())
                schemas += [resolve_pointer(root, schema["$ref"])] if "$ref" in schema else []
                options = inline_references(root, schema.get("anyOf") or schema.get("oneOf") or [])
                options = [option for option in options if isinstance(option, dict) and may_accept(option, value)]
                schemas += options if len(options) == 1 else []
        return list(expanded.values())

    def may_accept(schema: Json, value: Any) -> bool:
        if get_type_name(value) not in (get_declared_types(schema) or [get_type_name(value)]):
            return False
        properties = schema.get("properties", {}) if isinstance(value, dict) else {}
        tags = {key: child["const"] for key, child in properties.items() if type(child) is dict and "const" in child}
        return all(value.get(key, tag) == tag for key, tag in tags.items())

    def fill_value(schemas: list[Any], value: Any) -> Any:
        if not (schemas and isinstance(value, dict | list)):
            return value
        schemas = expand_schemas(list(schemas), value)
        if isinstance(value, list):
            item_schemas = [schema["items"] for schema in schemas if "items" in schema and "prefixItems" not in schema]
            return [fill_value(item_schemas, item) for item in value]
        children: dict[str, list[Any]] = {}
        for schema in schemas:
            for key, child in schema.get("properties", {}).items():
                children.setdefault(original_keys.get(key, key), []).append(child)
        filled = {key: fill_value(children.get(key, []), item) for key, item in value.items()}
        for key, candidates in children.items():
            for child in candidates + inline_references(root, candidates):
                if isinstance(child, dict) and "default" in child:
                    filled.setdefault(key, child["default"])
        return filled

    return fill_value([root], value)
