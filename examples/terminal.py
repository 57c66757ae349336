"""A run shown live in the terminal: calls that overlap the stream, a discarded reply, progress, and an approval.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
"""

import sys

import anyio

from callstream import Agent, Context, console, tool
from callstream.testing import Call, Fault, ScriptedAPI

QUESTION = "Where should we hike on Saturday: Bergen, Oslo or Tromsø? Plan it and tell the club."
FORECASTS = {"Bergen": "rain, 9 °C", "Oslo": "sun, 17 °C", "Tromsø": "sleet, 2 °C"}


@tool(read_only=True)
async def get_forecast(city: str, day: str) -> str:
    """Get the weather forecast."""
    await anyio.sleep(0.9)  # Simulates a service across the network.
    return FORECASTS.get(city, "no forecast")


@tool(read_only=True)
async def find_trail(ctx: Context, city: str, max_km: int) -> str:
    """Find the best trail near a city."""
    for sheet in range(4):
        ctx.progress("reading maps", done=sheet, total=4)
        await anyio.sleep(0.2)
    return f"{city} lake loop, {max_km - 1} km"


@tool(approval=True, eager_input_streaming=True)
async def mail_club(subject: str, body: str) -> str:
    """Send a mail to every member of the hiking club."""
    return "Sent."  # This example does not send email.


def make_scripted_api() -> ScriptedAPI:
    forecasts = [Call("get_forecast", {"city": city, "day": "Saturday"}) for city in FORECASTS]
    mail = {"subject": "Saturday's hike", "body": "We walk the Oslo lake loop, 11 km.\nMeet at ten, and bring lunch."}
    return ScriptedAPI(
        ["I'll compare the forecasts.", *forecasts[:2], Fault("drop")],
        ["I'll compare the three forecasts.", *forecasts],
        ["Only Oslo is dry, so I'll look for a trail there.", Call("find_trail", {"city": "Oslo", "max_km": 12})],
        ["The lake loop fits. I'll tell the club.", Call("mail_club", mail)],
        "Saturday's plan is the Oslo lake loop: 11 km, in the sun.",
        pace=0.06,
    )


def make_agent(*, live: bool) -> Agent:
    client = None if live else make_scripted_api().client()
    return Agent("claude-opus-4-8", tools=[get_forecast, find_trail, mail_club], client=client)


async def main() -> None:
    agent = make_agent(live="--live" in sys.argv)
    print("Model: Claude" if "--live" in sys.argv else "Model: scripted")
    result = await console.show(agent.stream(QUESTION))
    while result.pending:
        result = await console.show(agent.resume_stream(result, decisions=console.ask(result)))


if __name__ == "__main__":
    anyio.run(main)
