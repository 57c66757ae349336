"""Show a run in a terminal, and prompt for decisions. Text from the model or a tool is always escaped."""

from .._extras import require_extra

with require_extra("console", "rich"):
    import rich  # noqa: F401

from ._ask import ask
from ._show import show

__all__ = ["ask", "show"]
