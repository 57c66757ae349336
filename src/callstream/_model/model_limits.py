"""The known limits of each model. An unknown model starts with the highest, which the API's rejections correct."""

import re
import sys
from dataclasses import dataclass

from .._schema.strict import StrictCost

_STANDARD_STRICT_LIMITS = StrictCost(tools=20, optional=24, unions=16)
_RAISED_STRICT_LIMITS = StrictCost(tools=256, optional=sys.maxsize, unions=sys.maxsize)

# Searched for, not matched, because platforms wrap the name: `us.anthropic.claude-haiku-4-5-20251001-v1:0`.
_BEFORE_VERSION_4_6 = re.compile(r"claude-(3|4-|(opus|sonnet|haiku)-4(-[015]\b|-2025|@))")
_VERSION_5 = re.compile(r"claude-[a-z]+-5\b")
_WITH_RAISED_STRICT_LIMITS = re.compile(r"claude-(opus|sonnet)-5-6")


@dataclass(frozen=True, slots=True)
class ModelLimits:
    max_tokens: int
    context_window: int
    strict_limits: StrictCost
    thinks_by_default: bool


def get_model_limits(model: str, *, on_claude_api: bool) -> ModelLimits:
    max_tokens, context_window = (64_000, 200_000) if _BEFORE_VERSION_4_6.search(model) else (128_000, 1_000_000)
    has_raised_limits = on_claude_api and _WITH_RAISED_STRICT_LIMITS.search(model)
    strict_limits = _RAISED_STRICT_LIMITS if has_raised_limits else _STANDARD_STRICT_LIMITS
    return ModelLimits(max_tokens, context_window, strict_limits, bool(_VERSION_5.search(model)))
