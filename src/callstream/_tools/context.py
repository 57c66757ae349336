"""What a handler may know about the call that it serves."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

lazy from .delegation import CallScope

type ProgressCallback = Callable[[str, float | None, float | None], None]


@dataclass(frozen=True)
class Context[Deps = Any]:
    """Annotate a parameter with `Context[YourDeps]` to receive it. It never appears in a schema.

    To call a handler in a unit test, pass `Context(deps)`.
    """

    deps: Deps
    call_id: str = ""
    run_id: str = ""
    idempotency_key: str = ""
    """The same for every attempt at this call, and different for every other call."""
    # Quoted, with None first: `dataclass` resolves an annotation's first name, which would trigger the lazy import.
    call_scope: "None | CallScope" = field(default=None, repr=False, compare=False)  # noqa: UP037, RUF036
    """Internal, like `report_progress`."""
    report_progress: ProgressCallback | None = field(default=None, repr=False, compare=False)

    def progress(self, message: str = "", *, done: float | None = None, total: float | None = None) -> None:
        """Send the caller a `ToolProgress`. The model does not see it. It never blocks, and works from any thread."""
        if self.report_progress is not None:
            self.report_progress(str(message), done, total)
