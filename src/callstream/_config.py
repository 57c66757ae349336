"""An agent's frozen configuration: the options as given, and what is derived from them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from . import _tracing
from ._model.config import ModelConfig
from ._model.platforms import Client
from ._model.resources import ModelResources
from ._state.log_cache import LogCache
from ._state.records import RunSettings
from ._tools.output import OutputSchema
from ._tools.planning import AroundCall
from ._tools.registry import ToolRegistry
from ._values import Limits


@dataclass(frozen=True, slots=True)
class AgentConfig:
    options: Mapping[str, Any]
    """The arguments of `Agent`."""
    model: ModelConfig
    resources: ModelResources
    registry: ToolRegistry
    output_schema: OutputSchema | None
    settings: RunSettings
    around_call: AroundCall | None
    log_cache: LogCache
    span_attributes: _tracing.SpanAttributes


def build_config(options: Mapping[str, Any], original: AgentConfig | None = None) -> AgentConfig:
    """Whatever depends only on options that are unchanged since `original` is shared with it."""
    options = _read_options(options)
    limits, client, output = options["limits"], options["client"], options["output"]
    unchanged = {name: original for name in options if original and options[name] is original.options[name]}
    registry = unchanged["tools"].registry if "tools" in unchanged else ToolRegistry(options["tools"])
    resources = unchanged["client"].resources if "client" in unchanged else ModelResources(client)
    if "output" in unchanged:
        output_schema = unchanged["output"].output_schema
    else:
        output_schema = None if output in (None, str) else OutputSchema(output)
    model = ModelConfig(
        options["model"],
        fallback_models=options["fallback_models"],
        registry=registry,
        output_schema=output_schema,
        system=options["system"],
        max_tokens=options["max_tokens"],
        max_tokens_ceiling=limits.max_tokens_ceiling,
        params=options["params"],
        client=client,
    )
    return AgentConfig(
        options=options,
        model=model,
        resources=resources,
        registry=registry,
        output_schema=output_schema,
        settings=RunSettings(
            limits,
            model.context_windows,
            model.prefix_bytes,
            model.uses_server_compaction,
            (options["model"], *options["fallback_models"]),
            tuple(name for name, tool in registry.tools.items() if tool.options.get("background")),
        ),
        around_call=options["around_call"],
        log_cache=original.log_cache if original else LogCache(),
        span_attributes=_tracing.build_span_attributes(options["model"], client),
    )


def _read_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the options, and copy the collections, so that the caller's later changes cannot reach a copy."""
    if isinstance(fallback_models := options["fallback_models"] or (), str):
        raise TypeError(f"fallback_models must be a list of model ids, such as [{fallback_models!r}].")
    fallback_models = tuple(fallback_models)
    for model in (options["model"], *fallback_models):
        if not isinstance(model, str) or not model:
            raise ValueError(f"model must be an id such as 'claude-opus-4-8', not {model!r}.")
    client, max_tokens, journal, system = (options[name] for name in ("client", "max_tokens", "journal", "system"))
    if client is not None and not isinstance(client, Client):
        raise TypeError(f"client must be an async client such as AsyncAnthropic, not {type(client).__name__}.")
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError(f"max_tokens must be a positive integer or None, not {max_tokens!r}.")
    if journal is not None and not hasattr(journal, "claim"):
        raise TypeError(f"journal must be a Journal such as SQLiteJournal(path), not {type(journal).__name__}.")
    return {
        **options,
        "fallback_models": fallback_models,
        "tools": tuple(options["tools"]),
        "system": list(system) if isinstance(system, Iterable) and not isinstance(system, str | Mapping) else system,
        "limits": options["limits"] or Limits(),
        "params": dict(options["params"] or {}),
    }
