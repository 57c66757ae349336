import copy
import dataclasses
import json
import pickle
import subprocess
import sys
from decimal import Decimal

import genai_prices
import pytest

from callstream import Usage
from callstream._pricing import Rate, has_price
from callstream._usage import decode_usage, encode_usage

SONNET, OPUS, TIERED = "claude-sonnet-4-6", "claude-opus-4-8", "claude-sonnet-4-5"


def make_usage(model=SONNET, input_tokens=1000, output_tokens=100, **fields):
    return Usage.from_response({"input_tokens": input_tokens, "output_tokens": output_tokens, **fields}, model)


def make_iteration(iteration_type, model, input_tokens, output_tokens):
    return {"type": iteration_type, "model": model, "input_tokens": input_tokens, "output_tokens": output_tokens}


@pytest.mark.parametrize("model", [SONNET, OPUS, TIERED, "claude-haiku-5-5", "claude-opus-5-6"])
@pytest.mark.parametrize("prompt_tokens", [900, 100_000, 100_001, 200_000, 200_001, 950_000])
def test_cost_of_one_request_matches_genai_prices(model, prompt_tokens):
    raw_usage = {
        "input_tokens": prompt_tokens - 800,
        "output_tokens": 77,
        "cache_read_input_tokens": 300,
        "cache_creation_input_tokens": 500,
        "cache_creation": {"ephemeral_5m_input_tokens": 380, "ephemeral_1h_input_tokens": 120},
        "server_tool_use": {"web_search_requests": 3},
    }
    expected = genai_prices.extract_usage({"model": model, "usage": raw_usage}, provider_id="anthropic").calc_price()
    assert Usage.from_response(raw_usage, model).cost_usd == expected.total_price


def test_sum_prices_each_request_in_its_own_tier_and_stays_small():
    short, long = make_usage(TIERED, 150_000, 0), make_usage(TIERED, 250_000, 0)
    total = sum([short, long] * 1000, Usage())
    assert total.cost_usd == 1000 * (Decimal("0.45") + Decimal("1.5"))
    assert len(json.dumps(encode_usage(total))) < 400


def test_iterations_are_priced_by_their_own_models():
    iterations = [make_iteration("message", None, 1000, 100), make_iteration("advisor_message", OPUS, 2000, 200)]
    usage = make_usage(iterations=iterations)
    assert usage == Usage(1, 3000, 300)
    assert usage.by_model == {SONNET: Usage(1, 1000, 100), OPUS: Usage(0, 2000, 200)}
    assert [part.cost_usd for part in usage.by_model.values()] == [Decimal("0.0045"), Decimal("0.015")]
    assert usage.cost_usd == Decimal("0.0195")


@pytest.mark.parametrize(
    ("output_tokens", "categories", "expected"),
    [(0, [], "0.0045"), (0, ["cyber"], "0.0045"), (0, ["bio"], "0.0095"), (40, ["cyber"], "0.0105")],
)
def test_decline_before_any_output_is_free_unless_its_category_is_billed(output_tokens, categories, expected):
    declined = make_iteration("message", OPUS, 1000, output_tokens)
    served = make_iteration("fallback_message", SONNET, 1000, 100)
    raw_usage = {"input_tokens": 1000, "output_tokens": 100, "iterations": [declined, served]}
    usage = Usage.from_response(raw_usage, SONNET, refusal_categories=categories)
    assert (usage.input_tokens, usage.cost_usd) == (2000, Decimal(expected))


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        (OPUS, {"speed": "standard", "inference_geo": "not_available"}, Decimal("0.0075")),
        (OPUS, {"speed": "fast"}, Decimal("0.015")),
        (OPUS, {"inference_geo": "us"}, Decimal("0.00825")),
        (OPUS, {"inference_geo": "moon"}, None),
        (SONNET, {"speed": "fast"}, None),
        ("claude-3-haiku-20240307", {"server_tool_use": {"web_search_requests": 1}}, None),
        ("local-model", {}, None),
        ("claude-sonnet-4-5@20250929", {}, Decimal("0.0045")),
    ],
)
def test_price_modifiers_are_applied_or_make_the_cost_unknown(model, fields, expected):
    usage = make_usage(model, **fields)
    assert usage.cost_usd == usage.with_fixed_cost().cost_usd == expected


def test_bedrock_response_is_priced_by_the_requested_inference_profile():
    profile = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
    usage = Usage.from_response({"input_tokens": 1000}, "claude-sonnet-4-5-20250929", requested_model=profile)
    assert (usage.cost_usd, list(usage.by_model)) == (Decimal("0.0033"), [profile])


def test_cost_is_unknown_if_any_tokens_are_unpriced_or_unreported():
    assert has_price(Rate(SONNET)) and not has_price(Rate("local-model"))
    assert Usage().cost_usd == Usage(tool_calls=2).cost_usd == 0
    for unpriced in (Usage(1, 10, 5), make_usage("local-model"), Usage.from_response({}, SONNET)):
        total = make_usage() + unpriced
        assert total.cost_usd is None
        assert (total - unpriced).cost_usd == Decimal("0.0045")


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("model", [OPUS, "local-model"])
def test_copies_keep_the_cost(model, is_fixed):
    usage = make_usage(model, speed="fast") + make_usage(TIERED, 250_000) + Usage(tool_calls=2)
    usage = usage.with_fixed_cost() if is_fixed else usage
    stored = json.loads(json.dumps(encode_usage(usage)))
    for other in (pickle.loads(pickle.dumps(usage)), copy.deepcopy(usage), decode_usage(stored)):
        assert (other, other.cost_usd, other.by_model) == (usage, usage.cost_usd, usage.by_model)
    assert dataclasses.replace(usage, tool_calls=9).cost_usd == usage.cost_usd
    assert len({usage, Usage(**json.loads(json.dumps(dataclasses.asdict(usage))))}) == 1


def test_version_1_counters_decode_with_an_unknown_cost():
    usage = decode_usage(dataclasses.asdict(Usage(1, 2, 3, 4, 5, 6)))
    assert (usage, usage.cost_usd, usage.by_model) == (Usage(1, 2, 3, 4, 5, 6), None, {})


@pytest.mark.parametrize(
    "stored",
    [
        [],
        {"audio_tokens": 1},
        {"requests": "1"},
        {"charges": {}},
        {"charges": [{"requests": 1}]},
        {"charges": [{"model": SONNET, "discount": 1}]},
        {"charges": [{"model": SONNET, "cost_usd": "free"}]},
    ],
)
def test_malformed_stored_usage_is_rejected(stored):
    with pytest.raises(ValueError, match="usage"):
        decode_usage(stored)


def test_price_data_is_imported_only_to_look_up_a_price():
    program = f"""
import sys
from callstream._usage import Usage, decode_usage, encode_usage
usage = Usage.from_response({{"input_tokens": 1000}}, {SONNET!r})
encode_usage(usage + usage), usage.by_model, repr(usage)
fixed = decode_usage({encode_usage(make_usage().with_fixed_cost())!r})
print(fixed.cost_usd.normalize(), "genai_prices" in sys.modules)
print(usage.cost_usd.normalize(), "genai_prices" in sys.modules)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert output.split() == ["0.0045", "False", "0.003", "True"]


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("extra_tokens", [0, 5])
def test_only_charge_stores_its_counters_only_if_they_differ_from_the_totals(is_fixed, extra_tokens):
    usage = make_usage(server_tool_use={"web_search_requests": 2}) + Usage(input_tokens=extra_tokens, tool_calls=1)
    usage = usage.with_fixed_cost() if is_fixed else usage
    stored = encode_usage(usage)
    assert json.dumps(stored).count("output_tokens") == (2 if extra_tokens else 1)
    decoded = decode_usage(stored)
    assert (decoded, decoded.cost_usd, decoded.by_model) == (usage, usage.cost_usd, usage.by_model)
