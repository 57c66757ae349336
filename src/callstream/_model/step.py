"""The model step: carry out a `RequestTask`, and return its outcome as a record."""

import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import anthropic
import anyio
import anyio.to_thread

from .. import _tracing
from .._channel import Channel
from .._errors import ToolError
from .._json import Json, dump_json, truncate_text
from .._log import log_event
from .._pricing import Rate, has_price
from .._state.history import extract_final_text
from .._state.records import CallParsed, CallPlan, ReplyReceived, RequestFailed
from .._state.stop_reasons import can_run_calls, get_action
from .._state.tasks import RequestOptions, RequestTask
from .._tools.planning import CallPlanner
from .._usage import Usage
from ..events import RequestDelayed
from .assembler import Assembler
from .attempt import Attempt
from .blocks import StreamedBlock
from .builder import Request, build_request
from .capabilities import Capabilities, propose_downgrades, serialize_run_capabilities
from .config import ModelConfig
from .failures import get_error_message, get_request_id
from .message_cache import MessageCache
from .platforms import Client
from .rate_limiter import ThrottleTimeoutError
from .reply_calls import ReplyCalls
from .resources import ModelResources

_THROTTLE_REASONS = ("rate_limit", "overload")
_MAX_JITTER_SECONDS = 4.0
_DOWNGRADE_STATUS_CODES = (400, 403, 422)


class ModelStep:
    """Serves one run, one request at a time."""

    def __init__(
        self,
        config: ModelConfig,
        resources: ModelResources,
        client: Client,
        planner: CallPlanner,
        channel: Channel | None,
        run_id: str,
        message_cache: MessageCache | None = None,
    ) -> None:
        self._config = config
        self._resources = resources
        self._client = client
        self._planner = planner
        self._channel = channel
        self._run_id = run_id
        self._message_cache = message_cache or MessageCache()
        self._attempt: Attempt | None = None
        self._parsed_output: tuple[str, Any] | None = None
        self._last_failure: tuple[int, RequestFailed, Exception | None] | None = None
        self.last_error: Exception | None = None

    async def send(
        self, task: RequestTask, on_call_parsed: Callable[[CallParsed], None] | None
    ) -> ReplyReceived | RequestFailed:
        """`on_call_parsed` receives complete calls while the reply streams, so that read-only ones can start."""
        self._attempt = self.last_error = None
        if task.options.requires_price and (failure := _check_prices(self._config, task.options.model_index)):
            return failure
        throttled_seconds = await self._wait_before_sending(task.options)
        start_time = time.perf_counter()
        model = self._config.targets[task.options.model_index].model
        with _tracing.start_request_span(_tracing.build_span_attributes(model, self._client)) as span:
            _tracing.record_request(span, task.messages, self._config.targets[0].system)
            record = await self._request_reply(task, on_call_parsed, throttled_seconds)
            if isinstance(record, RequestFailed):
                event_name, fields = "request_failed", {"reason": record.reason}
                _tracing.record_usage(span, record.usage)
                _tracing.record_error(span, record.reason)
            else:
                event_name, fields = "reply_received", {"stop_reason": record.stop_reason}
                _tracing.record_usage(span, record.usage, record.stop_reason)
                _tracing.record_response(span, record.message_id, record.model, record.content, record.stop_reason)
        duration, request_id = time.perf_counter() - start_time, record.request_id
        log_event(
            logging.INFO,
            event_name,
            run_id=self._run_id,
            turn=task.turn,
            duration=duration,
            **fields,
            request_id=request_id,
        )
        self._attempt = None
        return record

    def get_partial_usage(self) -> Usage:
        """Return the usage of the request that is in flight, or whose `send` was cancelled."""
        return Usage() if self._attempt is None else self._attempt.get_usage()

    def parse_output(self, text: str) -> Any:
        """Return the typed output. The last result is cached, so that the user's validators run once."""
        if self._parsed_output is None or self._parsed_output[0] != text:
            assert self._config.output_schema is not None
            self._parsed_output = text, self._config.output_schema.parse(text)
        return self._parsed_output[1]

    async def _wait_before_sending(self, options: RequestOptions) -> float:
        """Return the seconds of the wait that count toward `Limits.retry_timeout`."""
        seconds, is_throttled = options.delay_seconds, options.delay_reason in _THROTTLE_REASONS
        if seconds:
            if not is_throttled:  # The rate limiter already spreads throttled requests.
                seconds += random.uniform(0, min(seconds / 2, _MAX_JITTER_SECONDS))
            self._emit_delay(options.delay_reason, seconds)
            await anyio.sleep(seconds)
        if self._channel is not None and self._channel.is_full:
            await self._channel.wait_for_capacity()
        return seconds if is_throttled else 0.0

    def _emit_delay(self, reason: str, seconds: float) -> None:
        if self._channel is not None:
            self._channel.put(RequestDelayed(reason, seconds))

    async def _request_reply(
        self, task: RequestTask, on_call_parsed: Callable[[CallParsed], None] | None, throttled_seconds: float
    ) -> ReplyReceived | RequestFailed:
        config, options, store = self._config, task.options, self._resources.capabilities
        if options.is_first_request and not options.container_id:
            options = replace(options, container_id=self._resources.containers.find_container_id(task.messages))
        # A server-side fallback can invalidate any call before it, so with `fallbacks` none starts early.
        starts_early = (
            config.registry.has_read_only_tool and not options.is_summary and not config.fields.get("fallbacks")
        )
        calls = ReplyCalls(self._planner, task, on_call_parsed if starts_early else None)

        def build(capabilities: Capabilities) -> Request:
            return build_request(config, capabilities, task.messages, options, self._message_cache)

        target = config.targets[options.model_index]
        capabilities = known_capabilities = store.get_capabilities(target, options.capabilities)
        while True:  # Terminates: each downgrade disables a capability or lowers max_tokens.
            attempt = self._attempt = Attempt(self._client, build(capabilities), options)
            if (failure := await self._send_attempt(attempt, options, calls, throttled_seconds)) is None:
                break
            candidates = propose_downgrades(capabilities, _get_rejection_message(attempt, failure))
            if (downgrade := next((item for item in candidates if build(item) != attempt.request), None)) is None:
                return self._record_failure(failure, attempt.error, options.model_index)
            capabilities, throttled_seconds = downgrade, failure.waited_seconds
        self._last_failure = None
        if capabilities is not known_capabilities:
            store.record_downgrade(target, capabilities)
        return await self._build_record(attempt, task, options, calls, serialize_run_capabilities(target, capabilities))

    def _record_failure(self, failure: RequestFailed, error: Exception | None, model_index: int) -> RequestFailed:
        """A timeout in the rate limiter's queue is reported with the run's own latest 429 or 529, if it has one."""
        self.last_error = error
        if not isinstance(error, ThrottleTimeoutError):
            self._last_failure = model_index, failure, error
        elif self._last_failure is not None:
            previous_index, previous, previous_error = self._last_failure
            if (previous_index, previous.throttle) == (model_index, failure.throttle):
                self.last_error = previous_error
                return replace(failure, message=previous.message, request_id=previous.request_id)
        return failure

    async def _send_attempt(
        self, attempt: Attempt, options: RequestOptions, calls: ReplyCalls, throttled_seconds: float
    ) -> RequestFailed | None:
        config, channel = self._config, None if options.is_summary else self._channel

        def create_assembler(uses_resumption: bool) -> Assembler:
            return Assembler(
                channel.put if channel else None,
                config.registry.inputs,
                calls.on_call_complete,
                model=attempt.request.fields["model"],
                output_validator=config.output_schema,
                uses_resumption=uses_resumption,
            )

        def after_chunk() -> Awaitable[None] | None:
            if calls.complete_blocks:
                return calls.report_complete_calls()
            return channel.wait_for_capacity() if channel is not None and channel.is_full else None

        return await attempt.send(
            create_assembler=create_assembler,
            after_chunk=after_chunk,
            on_delay=self._emit_delay,
            throttled_seconds=throttled_seconds,
        )

    async def _build_record(
        self, attempt: Attempt, task: RequestTask, options: RequestOptions, calls: ReplyCalls, capabilities: Json
    ) -> ReplyReceived | RequestFailed:
        reply, content = attempt.assembler, [block.json for block in attempt.blocks]
        assert attempt.response is not None and reply.stop_reason is not None
        usage, request_id = attempt.get_usage(), get_request_id(attempt.response.headers)
        call_blocks = [block for block in attempt.blocks if block.type == "tool_use"]
        runs_calls = bool(call_blocks) and can_run_calls(reply.stop_reason) and not options.is_summary
        if runs_calls and (failure := _check_calls(call_blocks, reply.stop_reason, task)):
            return replace(failure, usage=usage, request_id=request_id)
        # Planning runs the user's validators, which must not receive input from a truncated or refused reply.
        plans = [
            await calls.plan_call(block) if runs_calls else CallPlan(block.json["id"], block.json["name"])
            for block in call_blocks
        ]
        if container_id := reply.container_id or options.container_id:
            self._resources.containers.record_container(container_id, content)
        action = get_action(reply.stop_reason)
        is_final_answer = action == "finish" and not call_blocks and not options.is_summary
        return ReplyReceived(
            content,
            reply.stop_reason,
            usage,
            calls=plans,
            runs_calls=runs_calls,
            is_summary=options.is_summary,
            used_max_tokens_limit=attempt.request.uses_max_tokens_limit,
            container_id=container_id,
            stop_details=reply.stop_details if action == "refuse" else None,
            output_validation_errors=await self._validate_output(content) if is_final_answer else None,
            request_id=request_id,
            message_id=reply.message_id or None,
            model=reply.model,
            raw_usage=reply.raw_usage,
            context_tokens=reply.context_tokens,
            capabilities=None if capabilities == options.capabilities else capabilities,
        )

    async def _validate_output(self, content: list[Json]) -> str | None:
        """Return the errors of an invalid typed output, for the model."""
        if (output_schema := self._config.output_schema) is None:
            return None
        try:
            if output_schema.may_block:
                await anyio.to_thread.run_sync(self.parse_output, extract_final_text(content), abandon_on_cancel=True)
            else:
                self.parse_output(extract_final_text(content))
        except Exception as error:  # A validator may raise anything.
            errors = str(error) if isinstance(error, ToolError) else f"- Checking it raised {type(error).__name__}."
            return f"{errors}\nThe required JSON Schema: {dump_json(output_schema.schema)}"
        return None


def _check_prices(config: ModelConfig, model_index: int) -> RequestFailed | None:
    """Check each model that may serve the run, including those of the API's `fallbacks`."""
    speed, geo = str(config.fields.get("speed") or "standard"), str(config.fields.get("inference_geo") or "global")
    rates = [Rate(target.model, 0, speed, geo) for target in config.targets[model_index:]]
    if isinstance(fallbacks := config.fields.get("fallbacks"), list):
        rates += [Rate(str(item.get("model")), inference_geo=geo) for item in fallbacks if isinstance(item, dict)]
    if (rate := next((rate for rate in rates if not has_price(rate)), None)) is None:
        return None
    variant = "" if rate == Rate(rate.model) else f" with speed={rate.speed!r} and inference_geo={geo!r}"
    message = f"Limits.cost_usd cannot be enforced: the price of model {rate.model!r}{variant} is unknown."
    return RequestFailed("unknown_price", message)


def _get_rejection_message(attempt: Attempt, failure: RequestFailed) -> str:
    """Return the API's message if a capability downgrade could resolve the failure, and otherwise an empty string."""
    is_rejected = attempt.response is None and failure.status_code in _DOWNGRADE_STATUS_CODES and not failure.rejection
    return (
        get_error_message(attempt.error) if is_rejected and isinstance(attempt.error, anthropic.APIStatusError) else ""
    )


def _check_calls(blocks: list[StreamedBlock], stop_reason: str, task: RequestTask) -> RequestFailed | None:
    for block in blocks:
        if block.json["id"] in task.open_call_ids:
            message = "The stream broke: a tool_use block has the id of a call that is still running."
            return RequestFailed("connection_error", message, is_retryable=True)
        if block.json_error and stop_reason != "tool_use":
            name = truncate_text(block.json["name"], 128)
            message = (
                f"The reply stopped with {stop_reason}, but its call to {name!r} is incomplete ({block.json_error})."
            )
            return RequestFailed("incomplete_call", message)
    return None
