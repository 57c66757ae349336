"""The immutable request settings of an agent."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Final

import anthropic
import pydantic_core

from .._json import Json
from .._log import log_event
from .._tools.output import OutputSchema
from .._tools.registry import ToolRegistry
from .._tools.strict_policy import StrictPlan, StrictPolicy
from .breakpoints import DEFAULT_CACHE_CONTROL
from .model_limits import ModelLimits, get_model_limits
from .params import normalize_system, split_params
from .platforms import Client, is_claude_api
from .prefix import Prefix, build_prefix

_EAGER_STREAMING_FIELD = "eager_input_streaming"
_EAGER_STREAMING_BETA = "fine-grained-tool-streaming-2025-05-14"


@dataclass(frozen=True, eq=False)
class ModelTarget:
    """The settings that differ between an agent's model and each of its fallback models."""

    model: str
    limits: ModelLimits
    max_tokens_limit: int
    strict_policy: StrictPolicy
    _: KW_ONLY
    system: str | list[Json] | None
    output_schema: Json | None
    on_bedrock_invoke: bool
    _plans: dict[int, StrictPlan] = field(default_factory=dict, init=False)
    _prefixes: dict[tuple[int, bool], Prefix] = field(default_factory=dict, init=False)

    @functools.cached_property
    def strict_digest(self) -> str:
        """Identifies what the API compiles in strict mode: the model, the tools and the output format."""
        plan = self.get_strict_plan(0)
        return hashlib.sha256(repr((self.model, plan.definitions, plan.output_format)).encode()).hexdigest()[:16]

    def get_strict_plan(self, downgrade_count: int) -> StrictPlan:
        if downgrade_count not in self._plans:
            plan = self._plans[downgrade_count] = self.strict_policy.build_plan(downgrade_count)
            if plan.not_strict:
                log_event(logging.INFO, "tools_not_strict", tools=dict(plan.not_strict))
        return self._plans[downgrade_count]

    def get_prefix(self, downgrade_count: int, *, uses_output_format: bool) -> Prefix:
        if (key := (downgrade_count, uses_output_format)) not in self._prefixes:
            definitions = self.get_strict_plan(downgrade_count).definitions
            if self.on_bedrock_invoke:  # It rejects the field, and accepts the beta instead.
                definitions = [
                    {name: value for name, value in definition.items() if name != _EAGER_STREAMING_FIELD}
                    for definition in definitions
                ]
            prompted_schema = None if uses_output_format else self.output_schema
            self._prefixes[key] = build_prefix(definitions, self.system, prompted_schema)
        return self._prefixes[key]


class ModelConfig:
    """Nothing changes after construction. What the API's rejections reveal is kept in a `CapabilityStore`."""

    def __init__(
        self,
        model: str,
        *,
        fallback_models: Iterable[str],
        registry: ToolRegistry,
        output_schema: OutputSchema | None,
        system: Any,
        max_tokens: int | None,
        max_tokens_ceiling: int | None,
        params: Mapping[str, Any],
        client: Client | None,
    ) -> None:
        fields, sdk_options = split_params(params)
        if output_schema is not None and "format" in (fields.get("output_config") or ()):
            raise ValueError("Pass either output= or params['output_config']['format'], not both.")
        self.registry: Final = registry
        self.output_schema: Final = output_schema
        self.max_tokens: Final = max_tokens
        self.on_claude_api: Final = is_claude_api(client)
        self.on_bedrock_invoke: Final = isinstance(client, anthropic.AsyncAnthropicBedrock)
        self.has_explicit_cache_control: Final = "cache_control" in fields
        self.cache_control: Final[Json | None] = fields.pop("cache_control", DEFAULT_CACHE_CONTROL) or None
        self.fields: Final = fields
        system = normalize_system(system)

        def create_target(model_id: str, is_fallback: bool) -> ModelTarget:
            limits = get_model_limits(model_id, on_claude_api=self.on_claude_api)
            max_tokens_limit = max_tokens_ceiling or max(limits.max_tokens, max_tokens or 0)
            return ModelTarget(
                model_id,
                limits,
                min(max_tokens_limit, limits.max_tokens) if is_fallback else max_tokens_limit,
                StrictPolicy(
                    registry.declarations, output_schema.strict_schema if output_schema else None, limits.strict_limits
                ),
                system=system,
                output_schema=output_schema.schema if output_schema else None,
                on_bedrock_invoke=self.on_bedrock_invoke,
            )

        self.targets: Final = (create_target(model, False), *(create_target(name, True) for name in fallback_models))
        definitions = self.targets[0].get_strict_plan(0).definitions
        streams_eagerly = any(definition.get(_EAGER_STREAMING_FIELD) for definition in definitions)
        self.required_betas: Final = (_EAGER_STREAMING_BETA,) if self.on_bedrock_invoke and streams_eagerly else ()
        self.sdk_options: Final = sdk_options
        self.has_server_tools: Final = registry.has_server_tools or bool(fields.get("mcp_servers"))

    @functools.cached_property
    def context_windows(self) -> tuple[int, ...]:
        return tuple(target.limits.context_window for target in self.targets)

    @functools.cached_property
    def uses_server_compaction(self) -> bool:
        edits = (self.fields.get("context_management") or {}).get("edits") or ()
        return any(isinstance(edit, dict) and str(edit.get("type")).startswith("compact_") for edit in edits)

    @functools.cached_property
    def prefix_bytes(self) -> int:
        """The encoded size of tools and system, including the output schema. A deferred tool uses no context."""
        prefix = self.targets[0].get_prefix(0, uses_output_format=False)
        deferred_tools = [tool for tool in prefix.fields.get("tools", ()) if tool.get("defer_loading")]
        return len(prefix.encoded) - sum(len(pydantic_core.to_json(tool)) for tool in deferred_tools)
