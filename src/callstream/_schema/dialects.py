"""Convert a schema of any draft from 4 on, or of OpenAPI 3.0, to draft 2020-12 with every `$ref` in `$defs`.

The API reads every schema as draft 2020-12, and local validation uses the same converted schema, so the two agree.
Servers often omit `$schema` or mix drafts, so an older spelling is recognized by its form. The input has not been
checked against the metaschema yet: a malformed keyword is left for that check to report.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from .._json import MAX_DEPTH, Json, check_bounds, copy_json, to_json_value
from .normalization import (
    ANNOTATIONS,
    COMBINATORS,
    SchemaError,
    iter_children,
    list_subschemas,
    make_unique_name,
    resolve_pointer,
)

_MAX_SUBSCHEMAS_PER_VALUE = 10_000
_DEFAULT_BASE_URI = "https://schema.invalid/root"
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_REMOVED_KEYWORDS = {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"}
_NULLABLE_KEYWORDS = ("nullable", "x-nullable")
_IN_PLACE_KEYWORDS = {*COMBINATORS, "not", "if", "then", "else", "dependentSchemas"}


def convert_to_draft_2020(schema: Any) -> Json:
    """Return a converted copy of `schema`."""
    if not isinstance(schema, Mapping):
        raise SchemaError("its schema must be a JSON object")
    try:
        root: Json = to_json_value(schema)
        check_bounds(root)
    except ValueError, RecursionError:
        raise SchemaError(f"its schema is not finite JSON of at most {MAX_DEPTH} levels") from None
    dialect = str(root.get("$schema"))
    if "draft-03" in dialect:
        raise SchemaError("its schema is draft 3. Use draft 4 or later")
    for keyword in _NULLABLE_KEYWORDS:
        root.pop(keyword, None)  # A tool's input is never null.
    try:
        _collect_definitions(root)
        for node in list_subschemas(root):
            if "$ref" in node and "draft-0" in dialect and node is not root:  # These drafts ignore a $ref's siblings.
                for keyword in node.keys() - {"$ref", *ANNOTATIONS, *_NULLABLE_KEYWORDS}:
                    del node[keyword]
            _remove_malformed_keywords(node)
            _convert_keywords(node)
            _convert_nullable(node)
        _check_reference_cycles(root)
    except (ValueError, RecursionError) as error:
        raise SchemaError(f"its references cannot be resolved ({error})") from None
    return root


def _collect_definitions(root: Json) -> None:
    """Copy each reference's target into `$defs`, so that later rewrites cannot invalidate a JSON pointer."""
    resources: Json = {_DEFAULT_BASE_URI: root}
    references: list[tuple[Json, str, str]] = []
    visited_ids: set[int] = set()

    def index_node(node: Json, base_uri: str) -> None:
        if id(node) in visited_ids:
            return
        visited_ids.add(id(node))
        if isinstance(identifier := node.get("$id", node.get("id")), str):
            uri = _join_uri(base_uri, identifier)
            resources.setdefault(uri.removesuffix("#"), node)
            base_uri = urldefrag(uri).url
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in node:
                resources.setdefault(f"{base_uri}#{node[keyword]}", node)
        references.extend((node, key, base_uri) for key in _REFERENCE_KEYWORDS if isinstance(node.get(key), str))
        for child in iter_children(node):
            index_node(child, base_uri)

    def find_target(ref: str, base_uri: str) -> Any:
        uri = _join_uri(base_uri, ref)
        document_uri, fragment = urldefrag(uri)
        if uri in resources:
            return resources[uri]
        if document_uri not in resources:
            raise SchemaError(f"its $ref {ref!r} is external, and is never fetched. Copy the target into $defs")
        if fragment[:1] in ("", "/"):
            # Generators that put an $id on every node still write pointers from the root.
            for document in (resources[document_uri], root):
                with suppress(LookupError, TypeError, ValueError):
                    return resolve_pointer(document, unquote(fragment))
        raise SchemaError(f"its $ref {ref!r} has no target. Define it or remove it")

    index_node(root, _DEFAULT_BASE_URI)
    targets: Json = {}
    names: dict[int, str] = {}
    for node, keyword, base_uri in references:  # Grows when a target lies outside the schema keywords.
        ref = node.pop(keyword)
        is_root_anchor = keyword == "$dynamicRef" and ref == f"#{root.get('$dynamicAnchor')}"
        target = root if is_root_anchor else find_target(ref, base_uri)
        if id(target) not in names:
            name = re.sub(r"[^\w.-]", "_", ref.rpartition("/")[2], flags=re.ASCII)
            names[id(target)] = name = make_unique_name(name, targets)
            targets[name] = target
            if isinstance(target, dict):
                index_node(target, base_uri)
        node["$ref"] = f"#/$defs/{names[id(target)]}"
    for schema in (root, *targets.values()):
        for node in list_subschemas(schema) if isinstance(schema, dict) else ():
            node.pop("$defs", None)
            node.pop("definitions", None)
    if targets:
        root["$defs"] = copy_json(targets)


def _join_uri(base_uri: str, reference: str) -> str:
    # `urljoin` drops a base whose scheme it does not know, such as "urn:".
    return base_uri + reference if reference.startswith("#") else urljoin(base_uri, reference)


def _remove_malformed_keywords(node: Json) -> None:
    """Accept deviations that have only one reading, such as the nulls that serializers write for unset fields."""
    for keyword, value in list(node.items()):
        if keyword in _REMOVED_KEYWORDS or (value is None and keyword not in ("const", "default")):
            del node[keyword]
    for keyword in ("properties", "additionalProperties"):
        if node.get(keyword) == []:  # PHP encodes an empty object as an empty array.
            node[keyword] = {}
    if isinstance(types := node.get("type"), list):  # YAML reads an unquoted "null" as null.
        node["type"] = list(dict.fromkeys("null" if name is None else str(name) for name in types))
    if not isinstance(node.get("examples", []), list):
        node["examples"] = [node["examples"]]
    if isinstance(node.get("required"), bool):
        del node["required"]  # The parent, which is visited first, has read it.
    required, properties = node.get("required", []), node.get("properties")
    if isinstance(required, list) and isinstance(properties, dict):
        flagged = [key for key, child in properties.items() if type(child) is dict and child.get("required") is True]
        if (required or flagged) and all(isinstance(key, str) for key in required):
            node["required"] = list(dict.fromkeys(required + flagged))


def _convert_keywords(node: Json) -> None:
    if node.pop("discriminator", None) and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # The tag selects the member, so in OpenAPI the members often overlap.
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if prefix_items := node.pop("items"):
            node["prefixItems"] = prefix_items
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    node.pop("additionalItems", None)
    if isinstance(node.get("dependencies"), dict):
        for key, dependency in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            if isinstance(dependencies := node.setdefault(keyword, {}), dict):
                dependencies[key] = dependency


def _convert_nullable(node: Json) -> None:
    if True not in [node.pop(keyword, None) for keyword in _NULLABLE_KEYWORDS]:
        return
    if isinstance(node.get("type"), str) and node.keys().isdisjoint({"$ref", "enum", "const", *_IN_PLACE_KEYWORDS}):
        node["type"] = list(dict.fromkeys([node["type"], "null"]))
    elif constraints := {key: node.pop(key) for key in list(node) if key not in ANNOTATIONS}:
        node["anyOf"] = [constraints, {"type": "null"}]


def _check_reference_cycles(root: Json) -> None:
    """Reject references that recurse, or multiply exponentially, without descending into the value."""
    subschema_counts: dict[int, int] = {}

    def count_subschemas(node: Any, active_refs: tuple[str, ...]) -> int:
        if not isinstance(node, dict):
            return 1
        if id(node) not in subschema_counts:
            children = iter_children({key: node[key] for key in _IN_PLACE_KEYWORDS & node.keys()})
            count = 1 + sum(count_subschemas(child, active_refs) for child in children)
            if isinstance(ref := node.get("$ref"), str):
                if ref in active_refs:
                    raise SchemaError(f"its $ref {ref!r} is cyclic with no intervening object or array")
                count += count_subschemas(resolve_pointer(root, ref), (*active_refs, ref))
            if count > _MAX_SUBSCHEMAS_PER_VALUE:
                raise SchemaError(f"its schema applies more than {_MAX_SUBSCHEMAS_PER_VALUE} subschemas to one value")
            subschema_counts[id(node)] = count
        return subschema_counts[id(node)]

    if "$defs" in root:
        for node in list_subschemas(root):
            count_subschemas(node, ())
