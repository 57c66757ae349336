"""Import errors for optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def require_extra(extra: str, *packages: str) -> Iterator[None]:
    """Add installation instructions for `extra` if the block fails to import one of the top-level `packages`."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        # The command has a path because callstream is not published: the bare name could resolve to another project.
        raise ModuleNotFoundError(
            f"No module named {error.name!r}, which callstream's {extra!r} extra provides. "
            f"Install it from your callstream checkout or wheel: pip install 'path/to/callstream[{extra}]'",
            name=error.name,
        ) from None
