"""Ask another replica to stop a turn. Only a run's owner can append to its log, so the request is a run of its own.

Both replicas delete that run. It is a valid finished run, in case both are killed first or `runs()` lists it meanwhile.
"""

from contextlib import suppress

import anyio

from .._errors import RunBusy, RunNotFound
from .._state.codec import Entry, encode_entry
from .._state.records import PromptIdentified, ReplyReceived, RunSettings, RunStarted, SendRequest
from .._values import Limits
from ._turns import Turn
from ._users import Chat


async def store_stop_request(chat: Chat, turn: Turn) -> None:
    """Does nothing if the request is already stored, or if another client is storing one."""
    run_id, target = _get_run_id(chat), _encode_target(turn)
    if target in await chat.journal.read(run_id):
        return
    with anyio.CancelScope(shield=True), suppress(RunBusy):
        is_new = not await chat.journal.claim(run_id)
        try:
            await chat.journal.append(run_id, [*_encode_finished_run(chat), target] if is_new else [target], "finished")
        finally:
            await chat.journal.release(run_id)


async def take_stop_request(chat: Chat, turn: Turn) -> bool:
    """Delete any stored request, and return whether it was for `turn`."""
    if lines := await chat.journal.read(_get_run_id(chat)):
        await delete_stop_request(chat)
    return _encode_target(turn) in lines


async def delete_stop_request(chat: Chat) -> None:
    with suppress(RunBusy, RunNotFound):
        await chat.journal.delete(_get_run_id(chat))


def _get_run_id(chat: Chat) -> str:
    return f"stop/{chat.run_id}"


def _encode_target(turn: Turn) -> str:
    """The index alone would also match a new conversation that reuses the id of a deleted one."""
    return encode_entry(Entry(PromptIdentified(f"{turn.index}:{turn.message_id}")))


def _encode_finished_run(chat: Chat) -> list[str]:
    started = RunStarted([], f"Stop {chat.run_id}.", RunSettings(Limits()))
    reply = ReplyReceived([{"type": "text", "text": "ChatApp stored this stop request."}], "end_turn")
    return [encode_entry(Entry(record)) for record in (started, SendRequest(), reply)]
