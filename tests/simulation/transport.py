"""Forward the scripted API's responses as gateways do, and record what the client has received."""

import json

import anyio
import httpx2

from .clock import TICK

IGNORED_FRAMES = [b"", b"", b"", b'event: ping\ndata: {"type":"ping"}\n\n', b'data: {"type":"x"}\n\n']


class ObservedTransport(httpx2.AsyncBaseTransport):
    def __init__(self, simulation):
        self._simulation = simulation

    async def handle_async_request(self, request):
        simulation = self._simulation
        await anyio.sleep(TICK)
        simulation.check_deadline("a request")
        if json.loads(request.content).get("resumption", {}).get("token"):
            # The middleware continues the last reply, so its stop reason was not final.
            simulation.attempts[-1].stop_reason, simulation.attempts[-1].is_complete = None, False
        else:
            leaked_call_ids = [call.id for call in simulation.running_calls if not call.is_accepted]
            simulation.expect(not leaked_call_ids, 2, f"{leaked_call_ids} still ran after their reply was discarded")
        response = await simulation.api.transport().handle_async_request(request)
        if response.status_code != 200:
            return response
        return httpx2.Response(200, headers=response.headers, stream=ObservedBody(simulation, response))


class ObservedBody(httpx2.AsyncByteStream):
    def __init__(self, simulation, response):
        self._simulation, self._attempt, self._response = simulation, simulation.attempts[-1], response
        self._chunks = self._generate_chunks()
        self._calls_by_index = {}
        self._has_content = False
        simulation.open_response_count += 1

    def __aiter__(self):
        return self._chunks

    async def aclose(self):
        self._simulation.open_response_count -= 1
        self._attempt.close_time = anyio.current_time()

    async def _generate_chunks(self):
        random, attempt = self._simulation.random, self._attempt
        newline = random.choice([b"\n", b"\n", b"\r\n"])
        overlaps_blocks = random.random() < 0.2 and not self._simulation.uses_auto_resume
        delayed, has_failed = [], False
        async for frame in self._response.aiter_raw():
            event = json.loads(frame.partition(b"data: ")[2])
            if overlaps_blocks and event["type"] == "content_block_stop" and not delayed:
                delayed = [(event, frame)]  # Until the next block has started.
                continue
            due = [(event, frame), *delayed] if event["type"] == "content_block_start" else [*delayed, (event, frame)]
            delayed = []
            for event, frame in due:
                data = (random.choice(IGNORED_FRAMES) + frame).replace(b"\n", newline)
                offset = random.randrange(len(data) - 4) if random.random() < 0.2 else 0
                if offset:
                    yield data[:offset]
                if random.random() < 0.3:
                    await anyio.sleep(TICK)
                has_failed |= event["type"] == "error" and not attempt.is_complete
                self._record_event(event)
                yield data[offset:]
        attempt.is_complete = bool(attempt.stop_reason) and not has_failed  # Some servers send no `message_stop`.

    def _record_event(self, event):
        attempt = self._attempt
        match event:
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._has_content = True
                for call in attempt.calls:
                    call.has_successor |= call.is_closed or call in self._calls_by_index.values()
                if block["type"] == "tool_use":
                    self._calls_by_index[index] = self._simulation.calls[block["id"]]
            case {"type": "content_block_stop", "index": index} if index in self._calls_by_index:
                self._calls_by_index[index].is_closed = not event.get("incomplete")
            case {"type": "message_delta", "delta": delta}:
                attempt.stop_reason = delta["stop_reason"]
            case {"type": "message_stop"}:
                attempt.is_complete = True
            case {"type": "error", "error": error} if not attempt.is_complete:  # `message_stop` ends the reply.
                attempt.is_permanent_error = error["type"] == "invalid_request_error"
                # An attempt with content is billed, so it counts against `Limits.retries`.
                attempt.is_throttled = error["type"] == "overloaded_error" and not self._has_content
