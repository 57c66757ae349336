"""Token usage, its cost, and its stored form."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ._json import Json
from ._pricing import PROMPT_BUCKET_TOKENS, Quantities, Rate, calculate_cost, is_bedrock_model

TOKEN_COUNTERS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
"""The API's names, which `Usage`, `Quantities` and the stored form share, in this order."""

_BILLED_REFUSAL_CATEGORIES = ("bio", "frontier_llm", "reasoning_extraction")
"""A refusal before any output is billed only in these categories."""

Pricing = Literal["list", "fixed", "unknown"]


class ChargeKey(NamedTuple):
    rate: Rate
    pricing: Pricing
    """`list` is priced when read, `fixed` has its cost in `Charge.fixed_cost`, and `unknown` has no cost."""


class Charge(NamedTuple):
    quantities: Quantities = Quantities()
    fixed_cost: Decimal = Decimal(0)


_NO_CHARGE = Charge()

type Charges = dict[ChargeKey, Charge]
"""One entry for each distinct rate, so its size does not grow with the number of requests. Never mutated."""


@dataclass(frozen=True)
class Usage:
    """Totals over every request, discarded ones included. Add two with `+`. Equality compares the six counters."""

    requests: int = 0
    input_tokens: int = 0
    """As in the API, this excludes the two cache counters."""
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    tool_calls: int = 0
    _: KW_ONLY
    # Internal. As an InitVar it survives `dataclasses.replace`, but is absent from `asdict`, `repr` and `==`.
    if TYPE_CHECKING:
        charges: Charges = NotImplemented
    else:
        charges: InitVar[Any] = None

        def __post_init__(self, charges: Charges | None) -> None:
            object.__setattr__(self, "charges", charges or {})

    @classmethod
    def from_response(
        cls,
        raw_usage: Json,
        model: str,
        *,
        requested_model: str = "",
        refusal_categories: Sequence[str | None] = (),
    ) -> Usage:
        """Return the usage of one response, from the API's `usage` object and the model that served it.

        `refusal_categories` has an item for each model that declined, in order, including a final refusal.
        """
        # A Bedrock response names the base model, but the price depends on the requested inference profile.
        aliases = {model: requested_model} if is_bedrock_model(requested_model) else {}
        charges = _sum_charges(_split_response(raw_usage, model, aliases, refusal_categories))
        return _summarize_charges(charges)

    @property
    def cost_usd(self) -> Decimal | None:
        """The cost at list prices, or None if any price is unknown. The first read may import `genai-prices`."""
        attributed = _summarize_charges(self.charges)
        if any(getattr(self, name) != getattr(attributed, name) for name in TOKEN_COUNTERS):
            return None  # Some tokens have no model.
        total = Decimal(0)
        for key, charge in self.charges.items():
            if (cost := _get_cost(key, charge)) is None:
                return None
            total += cost
        return total

    @property
    def by_model(self) -> dict[str, Usage]:
        """The usage of each model id. A request counts for the model that served it; `tool_calls` is 0."""
        groups: dict[str, Charges] = {}
        for key, charge in self.charges.items():
            groups.setdefault(key.rate.model, {})[key] = charge
        return {model: _summarize_charges(charges) for model, charges in groups.items()}

    def with_fixed_cost(self) -> Usage:
        """Return a copy that stores today's cost, so that reading it is deterministic and needs no price data."""
        entries = []
        for key, charge in self.charges.items():
            cost = _get_cost(key, charge)
            fixed_key = ChargeKey(Rate(key.rate.model), "unknown" if cost is None else "fixed")
            entries.append((fixed_key, Charge(charge.quantities, cost or Decimal(0))))
        return replace(self, charges=_sum_charges(entries))

    def __add__(self, other: Usage) -> Usage:
        if not isinstance(other, Usage):
            return NotImplemented
        return self._combine(other, operator.add) if self.charges or any(_get_counters(self)) else other

    def __sub__(self, other: Usage) -> Usage:
        return self._combine(other, operator.sub) if isinstance(other, Usage) else NotImplemented

    def _combine(self, other: Usage, operation: Callable[[Any, Any], Any]) -> Usage:
        counters = map(operation, _get_counters(self), _get_counters(other), strict=True)
        return Usage(*counters, charges=_merge_charges(self.charges, other.charges.items(), operation))


_get_counters = operator.attrgetter(*Usage.__match_args__)


def get_count(raw_usage: object, name: str) -> int:
    """Return a counter from the API's JSON, or 0 if it is missing or malformed."""
    value = raw_usage.get(name) if isinstance(raw_usage, dict) else None
    return value if type(value) is int and value > 0 else 0


def get_iterations(raw_usage: Json) -> list[Json]:
    iterations = raw_usage.get("iterations")
    return [item for item in iterations if isinstance(item, dict)] if isinstance(iterations, list) else []


def _split_response(
    raw_usage: Json, model: str, aliases: dict[str, str], refusal_categories: Sequence[str | None]
) -> Iterator[tuple[ChargeKey, Charge]]:
    """Yield a charge for each iteration, since each has its own model and price tier."""
    speed, geo = str(raw_usage.get("speed") or "standard"), str(raw_usage.get("inference_geo") or "global")
    base_rate = Rate(aliases.get(model, model), 0, speed, "global" if geo == "not_available" else geo)
    iterations = get_iterations(raw_usage)
    has_fallback = any(item.get("type") == "fallback_message" for item in iterations)
    # The top-level counters omit compaction, advisors and declined models. Whatever they add is one more iteration.
    excess = {name: get_count(raw_usage, name) for name in TOKEN_COUNTERS}
    for iteration in iterations:
        excess = {name: count - get_count(iteration, name) for name, count in excess.items()}
    if max(excess.values()) > 0:
        iterations.append(excess)
    unassigned_1h_tokens = _get_1h_tokens(raw_usage) - sum(map(_get_1h_tokens, iterations))
    sampling_models: list[str] = []
    for iteration in iterations:
        name, iteration_type = str(iteration.get("model") or model), iteration.get("type", "message")
        input_tokens, output_tokens, write_tokens, read_tokens = [get_count(iteration, key) for key in TOKEN_COUNTERS]
        one_hour_tokens = min(_get_1h_tokens(iteration), write_tokens)
        if not iteration.get("cache_creation"):
            one_hour_tokens = max(min(unassigned_1h_tokens, write_tokens), 0)
            unassigned_1h_tokens -= one_hour_tokens
        rate = base_rate._replace(
            model=aliases.get(name, name),
            prompt_bucket=max(input_tokens + write_tokens + read_tokens - 1, 0) // PROMPT_BUCKET_TOKENS,
            speed="standard" if iteration_type == "advisor_message" else speed,
        )
        key = ChargeKey(rate, "list")
        if iteration_type in ("message", "fallback_message") and name not in sampling_models:
            hop_index = len(sampling_models)
            sampling_models.append(name)
            has_category = hop_index < len(refusal_categories)
            is_declined = has_category or (has_fallback and iteration_type == "message")
            is_billed = has_category and refusal_categories[hop_index] in _BILLED_REFUSAL_CATEGORIES
            if is_declined and not is_billed and not output_tokens:
                key = ChargeKey(Rate(rate.model), "fixed")
        yield key, Charge(Quantities(0, input_tokens, output_tokens, write_tokens, read_tokens, one_hour_tokens))
    # A gateway that reports no input tokens has not made the request free.
    is_reported = any(type(item.get("input_tokens")) is int for item in (raw_usage, *get_iterations(raw_usage)))
    web_searches = get_count(raw_usage.get("server_tool_use"), "web_search_requests")
    yield ChargeKey(base_rate, "list" if is_reported else "unknown"), Charge(Quantities(1, web_searches=web_searches))


def _get_1h_tokens(raw_usage: Json) -> int:
    return get_count(raw_usage.get("cache_creation"), "ephemeral_1h_input_tokens")


def _get_cost(key: ChargeKey, charge: Charge) -> Decimal | None:
    if key.pricing == "list":
        return calculate_cost(key.rate, charge.quantities)
    return charge.fixed_cost if key.pricing == "fixed" else None


def _summarize_charges(charges: Charges) -> Usage:
    totals = Quantities(*map(sum, zip(*[charge.quantities for charge in charges.values()], strict=True)))
    return Usage(*totals[: len(_SHARED_COUNTERS)], charges=charges)


def _sum_charges(entries: Iterable[tuple[ChargeKey, Charge]]) -> Charges:
    return _merge_charges({}, entries, operator.add)


def _merge_charges(
    charges: Charges, entries: Iterable[tuple[ChargeKey, Charge]], operation: Callable[[Any, Any], Any]
) -> Charges:
    merged = charges.copy()
    for key, charge in entries:
        if key in merged or operation is not operator.add:
            previous = merged.get(key, _NO_CHARGE)
            quantities = Quantities._make(map(operation, previous.quantities, charge.quantities, strict=True))
            charge = Charge(quantities, operation(previous.fixed_cost, charge.fixed_cost))
        merged[key] = charge
        if not any(charge.quantities):
            del merged[key]
    return merged


# The stored names, in the order of the fields that they hold. Zero counters and default values are omitted.
_SHARED_COUNTERS = ("requests", *TOKEN_COUNTERS)  # An only charge omits these if they equal the totals.
_STORED_COUNTERS = (*_SHARED_COUNTERS, "tool_calls")
_STORED_QUANTITIES = (*_SHARED_COUNTERS, "cache_creation_1h_input_tokens", "web_searches")
_STORED_RATE_DEFAULTS: Json = {"model": None, "prompt_bucket": 0, "speed": "standard", "inference_geo": "global"}


def encode_usage(usage: Usage) -> Json:
    """Return the stored form of `usage`. No price is looked up."""
    stored = _encode_counters(_STORED_COUNTERS, _get_counters(usage))
    charges = [_encode_charge(key, charge) for key, charge in usage.charges.items()]
    if len(charges) == 1 and _get_shared_counters(charges[0]) == _get_shared_counters(stored):
        charges = [{name: value for name, value in charges[0].items() if name not in _SHARED_COUNTERS}]
    return stored | {"charges": charges} if charges else stored


def decode_usage(stored: Json) -> Usage:
    """Read the stored form, or version 1's six counters. Raise `ValueError` for an unknown key or a wrong type."""
    counters = _decode_counters(stored, _STORED_COUNTERS, ("charges",))
    if not isinstance(charges := stored.get("charges", []), list):
        raise ValueError(f"usage key 'charges' must be an array, got {type(charges).__name__}")
    if len(charges) == 1 and isinstance(charges[0], dict) and not _get_shared_counters(charges[0]):
        charges = [charges[0] | _get_shared_counters(stored)]
    return Usage(*counters, charges=_sum_charges(map(_decode_charge, charges)))


def _get_shared_counters(stored: Json) -> Json:
    return {name: stored[name] for name in _SHARED_COUNTERS if name in stored}


def _encode_counters(names: Sequence[str], counts: Sequence[int]) -> Json:
    return {name: count for name, count in zip(names, counts, strict=True) if count}


def _encode_charge(key: ChargeKey, charge: Charge) -> Json:
    rate_items = zip(_STORED_RATE_DEFAULTS.items(), key.rate, strict=True)
    stored = {name: value for (name, default), value in rate_items if value != default}
    if key.pricing != "list":
        stored["cost_usd"] = str(charge.fixed_cost) if key.pricing == "fixed" else None
    return stored | _encode_counters(_STORED_QUANTITIES, charge.quantities)


def _decode_counters(stored: Json, names: Sequence[str], other_names: Iterable[str]) -> list[int]:
    if not isinstance(stored, dict):
        raise ValueError(f"usage must be an object, got {type(stored).__name__}")
    if unknown_keys := stored.keys() - {*names, *other_names}:
        raise ValueError(f"usage has unknown keys: {sorted(unknown_keys)}")
    if invalid_keys := [name for name in names if type(stored.get(name, 0)) is not int]:
        raise ValueError(f"usage keys {invalid_keys} must be integers")
    return [stored.get(name, 0) for name in names]


def _decode_charge(stored: Json) -> tuple[ChargeKey, Charge]:
    quantities = Quantities(*_decode_counters(stored, _STORED_QUANTITIES, (*_STORED_RATE_DEFAULTS, "cost_usd")))
    rate = Rate._make(stored.get(name, default) for name, default in _STORED_RATE_DEFAULTS.items())
    if tuple(map(type, rate)) != (str, int, str, str):
        raise ValueError(f"usage charge has an invalid rate: {rate}")
    if (cost := stored.get("cost_usd")) is None:
        return ChargeKey(rate, "unknown" if "cost_usd" in stored else "list"), Charge(quantities)
    with suppress(InvalidOperation):
        if isinstance(cost, str) and Decimal(cost).is_finite():
            return ChargeKey(rate, "fixed"), Charge(quantities, Decimal(cost))
    raise ValueError(f"usage key 'cost_usd' must be a decimal string or null, got {cost!r}")
