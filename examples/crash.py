"""A process crashes just after sending an email. Another resumes its run, and the email is not sent twice.

No API key is required: a scripted model calls the real tools. With --live, the agent uses the Claude API.
"""

import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

from callstream import Agent, Context, tool
from callstream.journal import SQLiteJournal
from callstream.testing import Call, ScriptedAPI, by_turn, last_results


@tool
def send_mail(ctx: Context[Path], to: str) -> str:
    """Tell a customer that their order has shipped."""
    with (ctx.deps / "outbox").open("a") as outbox:  # Simulates a mail server.
        print(to, file=outbox)
    if multiprocessing.parent_process():
        os._exit(9)  # Crash after the side effect, before the result is recorded.
    return "Sent."


def make_agent(directory: Path) -> Agent:
    script = by_turn(
        Call("send_mail", {"to": "customer-17@example.com"}),
        lambda request: f"I was told: {last_results(request)[0]['content']}",
    )
    client = None if "--live" in sys.argv else ScriptedAPI(script).client()
    return Agent("claude-opus-4-8", tools=[send_mail], client=client, journal=SQLiteJournal(directory / "runs.db"))


def start_run(directory: Path) -> None:
    agent = make_agent(directory)
    agent.run_sync("Tell customer-17@example.com that their order has shipped.", run_id="order-17", deps=directory)


def main(directory: Path) -> None:
    print("Model: Claude" if "--live" in sys.argv else "Model: scripted")
    process = multiprocessing.Process(target=start_run, args=[directory])
    process.start()
    process.join()
    print(f"The first process exited with status {process.exitcode}.")

    print(repr(make_agent(directory).resume_sync("order-17", deps=directory).text))
    print(f"Mails sent: {len((directory / 'outbox').read_text().splitlines())}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
