"""The stored form of records, format version 2. Each entry of a log is one line of JSON:

    {"version":2,"type":"call_finished","data":{...},"texts":{...},"crc32":"0123abcd"}

Every stored name is written down here. A field that is None, false or empty by default is left out while it has that
value. Decoding is strict: an unknown field may change what a record means, as an edited input does for an approval.
"""

import dataclasses
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

import jiter
import pydantic_core

from .._errors import JournalError
from .._json import Json
from .._usage import decode_usage, encode_usage
from .._values import Limits
from . import migration, records

VERSION = 2
_CHECKSUM_LENGTH = len(',"crc32":"0123abcd"}')


@dataclass(frozen=True, slots=True)
class Entry:
    """A record, with the texts for the model that applying it produced."""

    record: records.Record
    texts: dict[str, str] = field(default_factory=dict)
    templates: Mapping[str, str] | None = None
    """Set for a record of format version 1, which stored no texts."""


class Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _define_list(item: Codec) -> Codec:
    return Codec(lambda values: [*map(item.encode, values)], lambda values: tuple(map(item.decode, values)))


def _define_struct(cls: type[Any], **fields: str | tuple[str, Codec]) -> Codec:
    """`fields` maps each stored name to an attribute, with a codec if the value is not plain JSON."""
    specs = {name: (spec, None) if isinstance(spec, str) else spec for name, spec in fields.items()}
    defaults = {item.name: item.default for item in dataclasses.fields(cls)}
    assert {attribute for attribute, _ in specs.values()} == defaults.keys(), f"{cls} has a field with no stored name"
    empty_defaults = {attribute: default for attribute, default in defaults.items() if not default}

    def encode(instance: Any) -> Json:
        data = {}
        for name, (attribute, codec) in specs.items():
            value = getattr(instance, attribute)
            if attribute not in empty_defaults or value != empty_defaults[attribute]:
                data[name] = codec.encode(value) if codec and value is not None else value
        return data

    def decode(data: Json) -> Any:
        values = {}
        for name, value in data.items():
            attribute, codec = specs[name]
            values[attribute] = codec.decode(value) if codec and value is not None else value
        return cls(**values)

    return Codec(encode, decode)


_USAGE = Codec(encode_usage, decode_usage)
_DECIMAL = Codec(str, Decimal)
_TUPLE = Codec(list, tuple)
_LIMITS = _define_struct(
    Limits,
    turns="turns",
    retries="retries",
    max_tokens_ceiling="max_tokens_ceiling",
    output_tokens="output_tokens",
    tool_calls="tool_calls",
    concurrent_calls="concurrent_calls",
    result_chars="result_chars",
    retry_timeout="retry_timeout",
    run_timeout="run_timeout",
    cost_usd=("cost_usd", _DECIMAL),
    context_tokens="context_tokens",
)
SETTINGS = _define_struct(
    records.RunSettings,
    limits=("limits", _LIMITS),
    context_windows=("context_windows", _TUPLE),
    prefix_bytes="prefix_bytes",
    server_compaction="uses_server_compaction",
    models=("models", _TUPLE),
    background_tools=("background_tool_names", _TUPLE),
)
PLAN = _define_struct(
    records.CallPlan,
    id="id",
    name="name",
    rejection="rejection_message",
    read_only="is_read_only",
    lock="lock_key",
    approval="requires_approval",
    retry_safe="is_retry_safe",
    background="is_background",
    external="is_external",
    delegation="is_delegation",
    ends_run="ends_run",
    wait="wait_timeout_seconds",
    input="normalized_input",
    arguments="arguments",
    digests="argument_digests",
    generated_defaults="generated_defaults",
)
PENDING_PLAN = _define_struct(
    records.PendingPlan,
    plan=("plan", PLAN),
    kind="kind",
    block="block",
    parent_call_ids=("parent_call_ids", _TUPLE),
    parent_tool_names=("parent_tool_names", _TUPLE),
)
_REJECTION = _define_struct(
    records.Rejection,
    kind="kind",
    token_count="token_count",
    token_limit="token_limit",
    paths="paths",
    max_image_pixels="max_image_pixels",
)

RECORD_TYPES: dict[type[Any], tuple[str, Codec]] = {}


def _define_record(type_name: str, cls: type[Any], /, **fields: str | tuple[str, Codec]) -> None:
    RECORD_TYPES[cls] = type_name, _define_struct(cls, **fields)


_define_record(
    "run_started",
    records.RunStarted,
    history="history",
    prompt="prompt",
    settings=("settings", SETTINGS),
    conversation="is_conversation",
)
_define_record("prompt", records.PromptAdded, prompt="prompt", settings=("settings", SETTINGS))
_define_record("run_resumed", records.RunResumed, settings=("settings", SETTINGS), plans=("plans", _define_list(PLAN)))
_define_record("user_message", records.UserMessageQueued, content="content")
_define_record(
    "call_decided",
    records.CallDecided,
    call_id="call_id",
    kind="kind",
    content="content",
    error="is_error",
    output="output",
    input="edited_input",
    plan=("plan", PLAN),
)
_define_record("run_timed_out", records.RunTimedOut)
_define_record("run_stopped", records.RunStopped)
_define_record("prompt_id", records.PromptIdentified, message_id="message_id")
_define_record("request", records.SendRequest)
_define_record("call_parsed", records.CallParsed, plan=("plan", PLAN))
_define_record(
    "reply",
    records.ReplyReceived,
    content="content",
    stop_reason="stop_reason",
    usage=("usage", _USAGE),
    calls=("calls", _define_list(PLAN)),
    runs_calls="runs_calls",
    summary="is_summary",
    ceiling="used_max_tokens_limit",
    container="container_id",
    stop_details="stop_details",
    output_errors="output_validation_errors",
    request_id="request_id",
    message_id="message_id",
    model="model",
    raw_usage="raw_usage",
    context="context_tokens",
    capabilities="capabilities",
)
_define_record(
    "request_failed",
    records.RequestFailed,
    reason="reason",
    message="message",
    retryable="is_retryable",
    usage=("usage", _USAGE),
    retry_after="retry_after_seconds",
    request_id="request_id",
    status_code="status_code",
    error_type="error_type",
    throttle="throttle",
    waited="waited_seconds",
    rejection=("rejection", _REJECTION),
    sdk_retries="sdk_retry_count",
)
_define_record("call_started", records.RunCall, call_id="call_id")
_define_record("call_start_cancelled", records.CallStartCancelled, call_id="call_id")
_define_record("call_replanned", records.CallReplanned, plan=("plan", PLAN))
_define_record("call_interrupted", records.CallInterrupted, call_id="call_id")
_define_record(
    "call_suspended", records.CallSuspended, call_id="call_id", pending=("pending", _define_list(PENDING_PLAN))
)
_define_record("wait_timed_out", records.WaitTimedOut, call_id="call_id")
_define_record(
    "call_finished", records.CallFinished, call_id="call_id", content="content", error="is_error", output="output"
)
_define_record(
    "child",
    records.ChildRecorded,
    call_id="call_id",
    entries="entries",
    usage=("usage", _USAGE),
    decisions="decision_count",
)
_define_record("usage", records.UsageReported, usage=("usage", _USAGE))
_define_record(
    "budget",
    records.BudgetShared,
    output_tokens="output_tokens",
    tool_calls="tool_calls",
    cost_usd=("cost_usd", _DECIMAL),
)
_CODECS_BY_NAME = dict(RECORD_TYPES.values())


def encode_entry(entry: Entry) -> str:
    type_name, codec = RECORD_TYPES[type(entry.record)]
    stored: Json = {"version": VERSION, "type": type_name, "data": codec.encode(entry.record)}
    if entry.texts:
        stored["texts"] = entry.texts
    body = pydantic_core.to_json(stored)[:-1]
    return (body + _format_checksum(body)).decode()


def decode_entry(line: str, location: str = "a record") -> Entry:
    """Raises `JournalError` for a damaged entry, or one that only a newer release can read."""
    try:
        encoded = line.encode()
        stored = jiter.from_json(encoded)
        if (version := stored.pop("version")) == 1:
            type_name, data = migration.upgrade_record(**stored)
            return Entry(_CODECS_BY_NAME[type_name].decode(data), templates=migration.TEMPLATES)
        if version > VERSION:
            problem = f"it is in format {version}, and this callstream reads up to {VERSION}. Upgrade it"
        elif not encoded.endswith(_format_checksum(encoded[:-_CHECKSUM_LENGTH])):
            problem = "it is damaged (checksum mismatch)"
        else:
            return _decode_fields(**stored)
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # Its message could quote the conversation.
        problem = f"it is damaged, or has a field or type that this callstream does not know ({type(error).__name__})"
    raise JournalError(f"Cannot decode {location}: {problem}.")


def _decode_fields(type: str, data: Json, crc32: str, texts: dict[str, str] | None = None) -> Entry:
    return Entry(_CODECS_BY_NAME[type].decode(data), texts or {})


def _format_checksum(body: bytes) -> bytes:
    return b',"crc32":"%08x"}' % zlib.crc32(body)
