"""List prices of Claude models, from the data bundled with `genai-prices`. Nothing here uses the network."""

import re
from datetime import UTC, datetime
from decimal import Decimal
from typing import NamedTuple

# Importing the price data takes about half a second, so it waits for the first lookup.
lazy from genai_prices import data_snapshot, types

PROMPT_BUCKET_TOKENS = 100_000
"""Prices are linear within a tier, and Claude's tiers start at multiples of this prompt size. Requests in the same
bucket can therefore be summed before they are priced."""

_REGION_MULTIPLIERS = {"global": Decimal(1), "us": Decimal("1.1")}  # genai-prices has no data for `inference_geo`.
_TOKENS_PER_PRICE = 1_000_000
_SEARCHES_PER_PRICE = 1_000


class Rate(NamedTuple):
    """Everything that selects the unit prices of a request."""

    model: str
    prompt_bucket: int = 0
    speed: str = "standard"
    inference_geo: str = "global"


class Quantities(NamedTuple):
    """What was consumed at one rate."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    cache_creation_1h_input_tokens: int = 0
    """The part of `cache_creation_input_tokens` that has the one-hour lifetime."""
    web_searches: int = 0


def has_price(rate: Rate) -> bool:
    """Return whether `rate` has a known price. The first call imports `genai-prices`."""
    return calculate_cost(rate, Quantities(input_tokens=1, output_tokens=1)) is not None


def calculate_cost(rate: Rate, quantities: Quantities) -> Decimal | None:
    """Return the cost in US dollars at today's prices, or None if a price that it needs is unknown."""
    prices, multiplier = _find_prices(rate), _REGION_MULTIPLIERS.get(rate.inference_geo)
    if prices is None or multiplier is None:
        return None
    token_price_factor, one_hour_tokens = multiplier / _TOKENS_PER_PRICE, quantities.cache_creation_1h_input_tokens
    cost = Decimal(0)
    for count, price, factor in (
        (quantities.input_tokens, prices.input_mtok, token_price_factor),
        (quantities.output_tokens, prices.output_mtok, token_price_factor),
        (quantities.cache_creation_input_tokens - one_hour_tokens, prices.cache_write_mtok, token_price_factor),
        (one_hour_tokens, prices.cache_write_1h_mtok, token_price_factor),
        (quantities.cache_read_input_tokens, prices.cache_read_mtok, token_price_factor),
        (quantities.web_searches, prices.web_searches_kcount, Decimal(1) / _SEARCHES_PER_PRICE),
    ):
        if count:
            if (unit_price := _select_tier(price, rate.prompt_bucket)) is None:
                return None
            cost += count * unit_price * factor
    return cost


def is_bedrock_model(model: str) -> bool:
    return "anthropic." in model or model.startswith("arn:")


def _find_prices(rate: Rate) -> types.ModelPrice | None:
    provider_id = "aws" if is_bedrock_model(rate.model) else "anthropic"
    try:
        _, model = data_snapshot.get_snapshot().find_provider_model(rate.model, None, provider_id, None)
    except LookupError:
        return None
    if re.search(rf"{re.escape(model.id)}\d", rate.model):
        return None  # `genai-prices` matches by prefix, so it would price version 4-10 as 4-1.
    context = {} if rate.speed == "standard" else {"speed": rate.speed}
    if context and not any(variant.when == context for variant in model.price_variants or ()):
        return None  # `get_prices` would silently return the standard prices.
    return model.get_prices(datetime.now(UTC), context)


def _select_tier(price: Decimal | types.TieredPrices | None, prompt_bucket: int) -> Decimal | None:
    if not isinstance(price, types.TieredPrices):
        return price
    bucket_start, unit_price = prompt_bucket * PROMPT_BUCKET_TOKENS, price.base
    for tier in price.tiers:
        if tier.start <= bucket_start:
            unit_price = tier.price
        elif tier.start < bucket_start + PROMPT_BUCKET_TOKENS:
            return None  # The bucket spans two tiers.
    return unit_price
