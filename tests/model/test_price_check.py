"""A price that is unknown is None, and with `Limits.cost_usd` an error before the first request."""

import pytest
from support import MODEL, make_agent

from callstream import Limits, ModelError


@pytest.mark.parametrize(
    ("model", "params", "expected"),
    [
        ("claude-haiku-4-5", {"speed": "fast"}, "claude-haiku-4-5.*fast"),
        (MODEL, {"inference_geo": "unlisted"}, "unlisted"),
        (MODEL, {"fallbacks": [{"model": "claude-unlisted"}]}, "claude-unlisted"),
    ],
)
def test_cost_limit_checks_the_price_that_params_select(model, params, expected):
    agent, api = make_agent("Done.", model=model, params=params, limits=Limits(cost_usd=1))
    with pytest.raises(ModelError, match=expected):
        agent.run_sync("Go.")
    assert not api.requests


def test_cost_limit_accepts_params_with_a_known_price():
    params = {"speed": "fast", "inference_geo": "us", "fallbacks": "default"}
    agent, _ = make_agent("Done.", model="claude-opus-5-5", params=params, limits=Limits(cost_usd=1))
    assert agent.run_sync("Go.").usage.cost_usd > 0


def test_unlisted_version_does_not_get_the_price_of_its_prefix():
    agent, _ = make_agent("Done.", model="claude-opus-4-10")
    assert agent.run_sync("Go.").usage.cost_usd is None
