"""A scripted model that selects its reply by keyword.

Replies are derived from the request, so a conversation continues after a server restart.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from anthropic import AsyncAnthropic

from callstream.testing import Call, Fault, HttpError, ScriptedAPI, last_results

type Parts = list[str | Call | Fault]

FAULT_RESPONSES: Iterator[HttpError | Parts] = itertools.cycle(
    [
        HttpError(429, headers={"retry-after": "3"}),
        ["This reply loses its connection before it is complete, so it will disappear from the", Fault("drop")],
        ["The first attempt was rate limited, and the second lost its connection. This is the third."],
    ]
)


def create_scripted_client(pace: float = 0.06) -> AsyncAnthropic:
    return ScriptedAPI(select_response, pace=pace, keep_requests=False).client()


def select_response(request: dict[str, Any]) -> HttpError | Parts:
    messages = request["messages"]
    prompts = [text for message in messages if message["role"] == "user" and (text := get_prompt_text(message))]
    match = re.search(r"\border #?(\d{1,9})\b", prompts[-1], re.IGNORECASE)
    if match and not get_prompt_text(messages[-1]):
        return answer_result(messages[-2]["content"][-1]["name"], last_results(request)[0], int(match[1]))
    if match:
        tool_name = "track_parcel" if "where" in prompts[-1].lower() else "find_order"
        return ["I'll look that up.", Call(tool_name, {"number": int(match[1])})]
    if "rate limit" in prompts[-1].lower():
        return next(FAULT_RESPONSES)
    return [
        f"I am a scripted model, so I can only help with **order 17** and **order 18**.\n\nYou began with: {prompts[0]}"
    ]


def get_prompt_text(message: dict[str, Any]) -> str:
    """Return an empty string for a message that contains only tool results."""
    content = message["content"]
    return content if isinstance(content, str) else str(content[-1].get("text", ""))


def answer_result(tool_name: str, result: dict[str, Any], order_number: int) -> Parts:
    if "Outcome unknown" in str(result["content"]):
        return ["That call was interrupted, so I cannot tell whether it took effect."]
    if result.get("is_error"):
        return ["I did not send the email." if tool_name == "send_email" else f"I cannot find order {order_number}."]
    if tool_name == "track_parcel":
        return [f"Order {order_number} is **{result['content']}**."]
    if tool_name == "send_email":
        return ["The email is on its way."]
    order = json.loads(result["content"])
    body = (
        f"Hello,\n\nWe are sorry that your {order['item']} arrived damaged. A replacement leaves our shop today, "
        "and you do not need to return the first one.\n\nThe help desk"
    )
    email = {"to": order["customer"], "subject": f"A replacement for order {order_number}", "body": body}
    return [
        f"Order {order_number} is a **{order['item']}**. I drafted an email to the customer.",
        Call("send_email", email),
    ]
