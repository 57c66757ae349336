"""Validation of an agent's `params` and `system`."""

from collections.abc import Mapping
from typing import Any

import anthropic

from .._json import Json, to_json_value

_SDK_OPTIONS = ("betas", "user_profile_id", "workspace_id", "extra_headers", "extra_query", "timeout")
_RESERVED_FIELDS = {
    **{name: f"pass {name}= to Agent itself" for name in ("model", "system", "tools", "max_tokens")},
    "messages": "pass history= to run()",
    "stream": "every request streams",
    "thread": "callstream keeps the history itself",
    "compaction": "it makes every request a summary. Use context_management",
    "output_format": "pass output= to Agent",
}
_MAPPING_FIELDS = ("cache_control", "context_management", "output_config", "thinking", "tool_choice")


def split_params(params: Mapping[str, Any]) -> tuple[Json, Json]:
    """Return the fields of the request body, and the arguments of the SDK's `create` that are not in the body."""
    merged = {**params, **(params.get("extra_body") or {})}
    fields = {name: value for name, value in merged.items() if name != "extra_body" and _is_given(value)}
    if reserved_names := fields.keys() & _RESERVED_FIELDS.keys():
        raise ValueError(f"params cannot hold {min(reserved_names)!r}: {_RESERVED_FIELDS[min(reserved_names)]}.")
    # The options keep nested `omit` values: in `extra_headers`, one removes a header.
    sdk_options = {name: fields.pop(name) for name in _SDK_OPTIONS if name in fields}
    if "betas" in sdk_options:
        betas = sdk_options["betas"] or ()
        sdk_options["betas"] = [betas] if isinstance(betas, str) else list(betas)
    fields = to_json_value(_remove_omitted(fields))
    for name in _MAPPING_FIELDS:
        if fields.get(name) and not isinstance(fields[name], dict):
            raise TypeError(f"params[{name!r}] must be a mapping, not {type(fields[name]).__name__}.")
    return fields, sdk_options


def normalize_system(system: Any) -> str | list[Json] | None:
    if not system:
        return None
    normalized: str | list[Json] = to_json_value(system if isinstance(system, str) else list(system))
    if isinstance(normalized, list) and not all(isinstance(block, dict) for block in normalized):
        raise TypeError('system must be a string, or a list of blocks such as {"type": "text", "text": "..."}.')
    return normalized


def _is_given(value: object) -> bool:
    return not isinstance(value, anthropic.Omit | anthropic.NotGiven)


def _remove_omitted(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _remove_omitted(item) for key, item in value.items() if _is_given(item)}
    if isinstance(value, list | tuple):
        return [_remove_omitted(item) for item in value if _is_given(item)]
    return value
