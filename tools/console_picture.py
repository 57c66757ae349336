"""Redraw docs/console.svg from a real run of examples/terminal.py, on its scripted model, up to the approval.

python3 tools/dev.py python tools/console_picture.py
"""

import io
import re
import runpy
from pathlib import Path

import anyio
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from callstream import console

ROOT = Path(__file__).resolve().parent.parent
WIDTH = 96


def get_screen_lines(output: str) -> list[str]:
    """Return the lines that remain after the two sequences that rich redraws with: erase line, and cursor up."""
    lines = [""]
    for piece in re.split(r"(\n|\x1b\[2K|\x1b\[1A)", re.sub(r"\r|\x1b\[\?25[hl]", "", output)):
        if piece == "\n":
            lines.append("")
        elif piece == "\x1b[1A":
            lines.pop()
        else:
            lines[-1] = "" if piece == "\x1b[2K" else lines[-1] + piece
    return lines[:-1]


async def main() -> None:
    example, output = runpy.run_path(str(ROOT / "examples" / "terminal.py")), io.StringIO()
    terminal = Console(file=output, force_terminal=True, color_system="standard", width=WIDTH, height=40, _environ={})
    await console.show(example["make_agent"](live=False).stream(example["QUESTION"]), console=terminal)

    picture = Console(file=io.StringIO(), record=True, width=WIDTH)
    for line in get_screen_lines(output.getvalue()):
        picture.print(Text.from_ansi(line))
    svg = picture.export_svg(title="examples/terminal.py, on a scripted model", theme=MONOKAI, unique_id="console")
    # rich's template loads a font from the web.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL).replace("Fira Code", "DejaVu Sans Mono, Menlo")
    (ROOT / "docs" / "console.svg").write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    anyio.run(main)
