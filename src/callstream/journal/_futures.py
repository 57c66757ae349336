"""Await the result of a store's background thread from any event loop."""

from concurrent.futures import Future

from .._event_loop import create_event, get_scheduler


async def wait_for_future[T](future: Future[T]) -> T:
    """Return the result of `future`. If the caller is cancelled, cancel `future` and do not wait for it.

    `anyio.to_thread` would occupy one thread per waiting run, and `anyio.from_thread` would block the store's thread
    on the caller's event loop.
    """
    schedule, done = get_scheduler(), create_event()
    future.add_done_callback(lambda _: schedule(done.set))
    try:
        await done.wait()
    finally:
        future.cancel()
    return future.result()
