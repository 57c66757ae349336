"""What an endpoint accepts, as learned from its rejections of callstream's defaults.

A downgrade is a hypothesis of one request until the retry succeeds. Only then is it stored for other runs.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .._json import Json
from .._tools.strict_policy import MAX_STRICT_DOWNGRADES
from .config import ModelTarget

_MAX_TOKENS_EXCEEDED = re.compile(
    r"max_tokens: \d+ > (\d+)|maximum tokens you requested exceeds the model limit of (\d+)"
)
_CACHING_UNSUPPORTED = re.compile(r"cache_control: Extra inputs|did not allow prompt caching")
_STRICT_UNSUPPORTED = re.compile(
    r"\bstructured.outputs\b|\b(strict|output_config(\.format)?): Extra inputs|not support (strict|output)", re.I
)
_STRICT_TOO_COMPLEX = re.compile(
    r"too complex|compiled grammar|(grammar|schema) compilation|compilation timed out|many strict|Schemas contains"
    r"|^tools\.\d+\.custom: ",
    re.I,
)
_LEGACY_VERSION_REQUIRED = "Invalid API version"


@dataclass(frozen=True, slots=True)
class Capabilities:
    max_tokens: int | None = None
    supports_caching: bool = True
    supports_strict: bool = True
    requires_legacy_version: bool = False
    strict_downgrade_count: int = 0
    """The only field that depends on the tools, and the only one that changes the tools that are sent."""


def propose_downgrades(current: Capabilities, message: str) -> Iterator[Capabilities]:
    """Yield the downgrades that could resolve an API error with this `message`, mildest first."""
    if match := _MAX_TOKENS_EXCEEDED.search(message):
        if 0 < (limit := int(match[1] or match[2])) < (current.max_tokens or limit + 1):
            yield replace(current, max_tokens=limit)
    elif _CACHING_UNSUPPORTED.search(message):
        yield replace(current, supports_caching=False)
    elif _LEGACY_VERSION_REQUIRED in message:
        yield replace(current, requires_legacy_version=True)
    elif _STRICT_UNSUPPORTED.search(message):
        yield replace(current, supports_strict=False, strict_downgrade_count=MAX_STRICT_DOWNGRADES)
    elif _STRICT_TOO_COMPLEX.search(message):
        for count in range(current.strict_downgrade_count + 1, MAX_STRICT_DOWNGRADES + 1):
            yield replace(current, strict_downgrade_count=count)


def serialize_run_capabilities(target: ModelTarget, capabilities: Capabilities) -> Json:
    """Return what a reply record stores, so that its run keeps the same tools. The keys are stored names."""
    return {"strict_digest": target.strict_digest, "strict_downgrade_count": capabilities.strict_downgrade_count}


class CapabilityStore:
    """The confirmed downgrades for one client. A write lost to a race between threads costs one rejected request."""

    def __init__(self) -> None:
        self._by_model: dict[str, Capabilities] = {}
        self._strict_downgrade_counts: dict[str, int] = {}  # By `ModelTarget.strict_digest`.

    def get_capabilities(self, target: ModelTarget, stored: Json | None = None) -> Capabilities:
        """`stored` is the result of `serialize_run_capabilities` for the run's previous reply."""
        capabilities = self._by_model.get(target.model) or Capabilities()
        if stored and stored.get("strict_digest") == target.strict_digest:
            # Changing a live run's tools would invalidate its prompt cache and its thinking signatures.
            count = stored["strict_downgrade_count"]
        elif capabilities.supports_strict:
            count = self._strict_downgrade_counts.get(target.strict_digest, 0)
        else:
            count = MAX_STRICT_DOWNGRADES
        return replace(capabilities, strict_downgrade_count=count) if count else capabilities

    def record_downgrade(self, target: ModelTarget, confirmed: Capabilities) -> None:
        """Merge `confirmed` with what concurrent runs have recorded since it was read."""
        known = self.get_capabilities(target)
        self._by_model[target.model] = Capabilities(
            max_tokens=min(filter(None, (known.max_tokens, confirmed.max_tokens)), default=None),
            supports_caching=known.supports_caching and confirmed.supports_caching,
            supports_strict=known.supports_strict and confirmed.supports_strict,
            requires_legacy_version=known.requires_legacy_version or confirmed.requires_legacy_version,
        )
        if count := max(known.strict_downgrade_count, confirmed.strict_downgrade_count):
            self._strict_downgrade_counts[target.strict_digest] = count
