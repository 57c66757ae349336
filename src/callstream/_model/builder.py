"""Build one request: a pure function of the configuration, the capabilities and the run's state."""

from dataclasses import dataclass, field

import pydantic_core

from .._json import Json
from .._state.tasks import RequestOptions
from . import breakpoints
from .capabilities import Capabilities
from .config import ModelConfig, ModelTarget
from .message_cache import MessageCache
from .prefix import Prefix

_FORCED_TOOL_CHOICES = ("any", "tool")
_LEGACY_BEDROCK_VERSION = "bedrock-2023-05-31"
_THINKING_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_DROP_THINKING_BLOCKS = 1  # A value of `RequestOptions.thinking_recovery`.


@dataclass(slots=True)
class Request:
    fields: Json
    """The body, except `tools`, `system` and `messages`."""
    prefix: Prefix
    messages: list[Json]
    sdk_options: Json
    """The arguments of the SDK's `create` that are not in the body."""
    required_betas: tuple[str, ...]
    """The betas that callstream's own fields need, in addition to the user's."""
    uses_max_tokens_limit: bool
    cache: MessageCache = field(compare=False)

    @property
    def body(self) -> Json:
        return {**self.fields, **self.prefix.fields, "messages": self.messages}

    def encode_body(self) -> bytes:
        members = b",".join(filter(None, (pydantic_core.to_json(self.fields)[1:-1], self.prefix.encoded)))
        return b'{%b,"messages":[%b]}' % (members, b",".join(self.cache.encode(self.messages)))


def build_request(
    config: ModelConfig, capabilities: Capabilities, messages: list[Json], options: RequestOptions, cache: MessageCache
) -> Request:
    """`cache` only memoizes: the result does not depend on its contents."""
    target, downgrade_count = config.targets[options.model_index], capabilities.strict_downgrade_count
    output_format = target.get_strict_plan(downgrade_count).output_format
    prefix = target.get_prefix(downgrade_count, uses_output_format=output_format is not None)
    if output_format is not None and (prefix.enables_citations or options.has_citations):
        # The API rejects an output format beside citations.
        output_format, prefix = None, target.get_prefix(downgrade_count, uses_output_format=False)

    max_tokens, uses_max_tokens_limit = _choose_max_tokens(config, target, capabilities, options)
    fields = {"model": target.model, **config.fields, "max_tokens": max_tokens, "stream": True}
    if options.is_summary:
        _remove_output_constraints(fields)
    elif output_format is not None:
        json_format = {"type": "json_schema", "schema": output_format}
        fields["output_config"] = {**(fields.get("output_config") or {}), "format": json_format}
    if "tools" in prefix.fields and (tool_choice := _choose_tool_choice(config, options)):
        fields["tool_choice"] = tool_choice
    if container_id := options.container_id:
        container = fields.get("container")
        fields["container"] = {**container, "id": container_id} if isinstance(container, dict) else container_id
    if capabilities.requires_legacy_version and config.on_bedrock_invoke:
        fields.setdefault("anthropic_version", _LEGACY_BEDROCK_VERSION)

    request = Request(fields, prefix, messages, config.sdk_options, config.required_betas, uses_max_tokens_limit, cache)
    if options.thinking_recovery:
        _recover_thinking(request, target, options.thinking_recovery)
    _place_breakpoints(request, config, config.cache_control if capabilities.supports_caching else None, options)
    return request


def _choose_max_tokens(
    config: ModelConfig, target: ModelTarget, capabilities: Capabilities, options: RequestOptions
) -> tuple[int, bool]:
    """Return `max_tokens`, and whether a truncated reply could not be retried with a higher value."""
    minimum = ((config.fields.get("thinking") or {}).get("budget_tokens") or 0) + 1  # The API's rule.
    limit = min(target.max_tokens_limit, capabilities.max_tokens or target.max_tokens_limit)
    if options.max_tokens_cap is not None:
        limit = min(limit, max(options.max_tokens_cap, minimum))
    requested = limit if options.use_max_tokens_limit else min(config.max_tokens or limit, limit)
    if options.remaining_output_tokens is None:
        return requested, requested == limit
    return min(requested, max(options.remaining_output_tokens, minimum)), requested == limit


def _remove_output_constraints(fields: Json) -> None:
    """A summary is free text: the user's output format or stop sequences would corrupt it."""
    fields.pop("stop_sequences", None)
    configured = fields.pop("output_config", None) or {}
    if output_config := {name: value for name, value in configured.items() if name != "format"}:
        fields["output_config"] = output_config


def _choose_tool_choice(config: ModelConfig, options: RequestOptions) -> Json | None:
    # A summary request keeps `tool_choice` if it can, because changing it invalidates the cached messages. The
    # runner can decline a client tool call, but not a call that the server executes.
    if options.disable_tools or (options.is_summary and config.has_server_tools):
        return {"type": "none"}
    choice: Json | None = config.fields.get("tool_choice")
    may_force = options.allow_forced_tool_choice and not options.is_summary
    if choice and choice.get("type") in _FORCED_TOOL_CHOICES and not may_force:
        return {name: value for name, value in choice.items() if name != "name"} | {"type": "auto"}
    return choice


def _recover_thinking(request: Request, target: ModelTarget, recovery_level: int) -> None:
    """Make the API accept a history whose thinking signatures are bound to other tools, system or messages."""
    thinking = request.fields.get("thinking") or ({"type": "adaptive"} if target.limits.thinks_by_default else {})
    if recovery_level == _DROP_THINKING_BLOCKS and thinking.get("type") in ("adaptive", "enabled"):
        binding = {**(thinking.get("block_binding") or {}), "prefix_mismatch_behavior": "drop_block"}
        request.fields["thinking"] = {**thinking, "block_binding": binding}
        request.required_betas += (_THINKING_BINDING_BETA,)
    else:  # The API rejects `block_binding` when thinking is off.
        request.messages = list(request.cache.remove_thinking(request.messages))


def _place_breakpoints(request: Request, config: ModelConfig, control: Json | None, options: RequestOptions) -> None:
    in_prefix = request.prefix.breakpoints
    free_count = max(breakpoints.MAX_BREAKPOINTS - len(in_prefix), 0)
    messages, in_messages = breakpoints.limit_breakpoints(request.messages, free_count, request.cache)
    request.messages, free_count = messages, free_count - len(in_messages)
    if control is None or not free_count:
        return

    message_control = breakpoints.choose_lifetime(control, [*in_prefix, *in_messages])
    previous_end = breakpoints.find_previous_request_end(messages)
    marks_last_block = _has_later_reader(request, config, options) and not breakpoints.has_final_breakpoint(messages)
    if marks_last_block:
        free_count -= 1
        if config.on_claude_api:  # Not every platform accepts the top-level field.
            request.fields["cache_control"] = message_control
        else:
            request.messages = breakpoints.mark_message(messages, len(messages) - 1, message_control)
    if free_count:
        request.prefix = request.prefix.add_breakpoint(breakpoints.choose_lifetime(control, in_prefix, in_messages))
        free_count -= len(request.prefix.breakpoints) - len(in_prefix)
    # A summary request only reads the previous request's entry: no later request extends its messages.
    if (
        free_count
        and previous_end >= 0
        and (options.is_summary or breakpoints.exceeds_lookback(messages, previous_end))
    ):
        previous_control = breakpoints.choose_lifetime(message_control, (), in_messages[-1:])
        request.messages = breakpoints.mark_message(request.messages, previous_end, previous_control)


def _has_later_reader(request: Request, config: ModelConfig, options: RequestOptions) -> bool:
    """Return whether a later request may read a cache entry for these messages. An unread entry costs 25% extra."""
    if options.is_summary:
        return False
    if options.is_conversation or config.has_explicit_cache_control or len(request.messages) > 1:
        return True
    # After a forced call `tool_choice` changes, which invalidates the cached messages.
    return "tools" in request.prefix.fields and (request.fields.get("tool_choice") or {}).get("type", "auto") == "auto"
