"""The `tools` and `system` fields of a request. Each variant is built and encoded once per agent."""

import functools
from dataclasses import dataclass

import pydantic_core

from .._json import Json, dump_json
from .._state.block_repair import has_citations_enabled
from .._state.history import to_blocks
from .breakpoints import mark_prefix
from .cache_warming import CacheablePrefix, find_prefixes
from .message_cache import find_breakpoints

_OUTPUT_INSTRUCTION = "Give your final answer as bare JSON, without a code fence or other text. Its schema: "


@dataclass(frozen=True)
class Prefix:
    fields: Json

    @functools.cached_property
    def encoded(self) -> bytes:
        """The members of a JSON object, without its braces."""
        return pydantic_core.to_json(self.fields)[1:-1]

    @functools.cached_property
    def breakpoints(self) -> list[Json]:
        return find_breakpoints(self.fields.get("tools")) + find_breakpoints(self.fields.get("system"))

    @functools.cached_property
    def cacheable_prefixes(self) -> list[CacheablePrefix]:
        return find_prefixes(self.fields, is_first_request=False)

    @functools.cached_property
    def enables_citations(self) -> bool:
        return any(map(has_citations_enabled, self.fields.get("tools", ())))

    @functools.cached_property
    def _variants(self) -> dict[str, Prefix]:
        return {}

    def add_breakpoint(self, control: Json) -> Prefix:
        if (key := repr(control)) not in self._variants:
            self._variants[key] = Prefix(mark_prefix(self.fields, control))
        return self._variants[key]


def build_prefix(definitions: list[Json], system: str | list[Json] | None, prompted_schema: Json | None) -> Prefix:
    """`prompted_schema` is the output schema to request in the system prompt, in place of an output format."""
    if prompted_schema is not None:
        system = [*to_blocks(system or []), *to_blocks(_OUTPUT_INSTRUCTION + dump_json(prompted_schema))]
    return Prefix({name: value for name, value in (("tools", definitions), ("system", system)) if value})
