"""Escape and wrap untrusted text for a terminal.

Markup needs no escaping: everything reaches rich as `Text`, which it never parses.
"""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from rich.cells import chop_cells
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.text import Text

from .._json import truncate_text

# Python calls these printable, but they are invisible: fillers and variation selectors.
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")
PROSE_CHARACTERS = frozenset("\n\xa0\u2009\u200c\u200d\u202f\u3000\ufe0f") | set(map(chr, range(0x1FA70, 0x1FB00)))
"""Not escaped in prose: Unicode spaces, the joiners of some scripts, and emoji newer than Python's Unicode data."""


def escape_text(text: str, allowed: Container[str] = "") -> str:
    """Escape each character that a terminal would interpret or hide, as in `\\x1b` and `\\u202e`."""
    if text.isprintable() and not _INVISIBLE.search(text):
        return text
    return "".join(c if c in allowed or (c.isprintable() and not _INVISIBLE.match(c)) else ascii(c)[1:-1] for c in text)


def truncate_and_escape(text: str, max_length: int) -> str:
    """Return the start of `text`, escaped and on one line."""
    return escape_text(truncate_text(text, max_length))


def wrap_line(line: str, width: int) -> Iterator[str]:
    """Yield at least one piece. Each fits in `width` cells, and their concatenation is `line`."""
    offset, width = 0, max(width, 2)
    # Only a window is measured, so that a long line, or one of zero-width characters, costs no more per piece.
    while (piece := "".join(chop_cells(line[offset : offset + 2 * width], width)[:1])) and offset + len(piece) < len(
        line
    ):
        end = piece.rfind(" ") + 1 or len(piece)
        yield piece[:end]
        offset += end
    yield piece


@dataclass
class Lines:
    """Lines exactly as given. A character that the output cannot encode becomes `?` instead of an error."""

    lines: Sequence[Text]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.lines:
            for text, style, _ in line.render(console):
                visible = text.encode(options.encoding, "replace").decode(options.encoding)
                yield Segment(visible, console.get_style(line.style) + style)
            yield Segment.line()
