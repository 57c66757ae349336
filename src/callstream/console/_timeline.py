"""When the model streamed and when each call ran, as bars on one time axis."""

from typing import NamedTuple

from rich.text import Text

_MAX_LANES = 12


class Span(NamedTuple):
    name: str
    start_time: float
    end_time: float
    style: str
    is_dropped: bool = False


def render_timeline(
    replies: list[Span], calls: list[Span], seconds: float, width: int, *, ascii_only: bool
) -> list[Text]:
    """Times are seconds since the start of the run."""
    lanes = [("model", replies), *_group_lanes(sorted(calls, key=lambda span: span.start_time))]
    label_width = min(max(Text(name).cell_len for name, _ in lanes), width // 3)
    cell_count = max(width - label_width - 1, 1)
    accepted_mark, dropped_mark, idle_mark = "#x." if ascii_only else "━┅·"
    lines = []
    for name, spans in lanes:
        bar = [(idle_mark, "bright_black")] * cell_count
        for span in spans:
            first, last = (
                min(int(time / (seconds or 1) * cell_count), cell_count - 1)
                for time in (span.start_time, span.end_time)
            )
            mark = (dropped_mark, "red") if span.is_dropped else (accepted_mark, span.style)
            bar[first : last + 1] = [mark] * (last + 1 - first)
        title = Text(name)
        title.truncate(label_width, overflow="ellipsis", pad=True)
        lines.append(Text.assemble(title, " ", *bar))
    return [*lines, Text(f"{'':{label_width}} 0{f'{seconds:.1f}s':>{cell_count - 1}}", "dim")]


def _group_lanes(calls: list[Span]) -> list[tuple[str, list[Span]]]:
    """Return a lane for each call or, above `_MAX_LANES` calls, for each tool. Excess tools share the last lane."""
    if len(calls) <= _MAX_LANES:
        return [(span.name, [span]) for span in calls]
    by_name: dict[str, list[Span]] = {}
    for span in calls:
        has_capacity = span.name in by_name or len(by_name) < _MAX_LANES - 1
        by_name.setdefault(span.name if has_capacity else "other tools", []).append(span)
    return [(f"{name} ({len(spans)})", spans) for name, spans in by_name.items()]
