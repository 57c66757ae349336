"""Markdown formatting, and the generated regions of docs/performance.md and README.md."""

import os
import platform
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE_PATH = ROOT / "docs" / "performance.md"
README_PATH = ROOT / "README.md"
_PACKAGES = ("anthropic", "httpx2", "aiohttp", "chatlas", "pydantic-ai-slim", "langchain", "langchain-anthropic")
_PACKAGES += ("langgraph", "strands-agents", "pydantic", "jsonschema-rs", "trio", "rich", "mcp", "psycopg")


def print_progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr)


def format_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---", *["---:"] * (len(columns) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def parse_table(markdown: str) -> list[dict[str, str]]:
    """Return the rows of the only table in `markdown`, keyed by column name."""
    lines = [line[2:-2].split(" | ") for line in markdown.splitlines() if line.startswith("| ")]
    return [dict(zip(lines[0], cells, strict=True)) for cells in lines[2:]]


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{0 if seconds >= 0.1 else 1 if seconds >= 0.001 else 2}f} ms"


def describe_environment() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", cpuinfo_path.read_text()) if cpuinfo_path.exists() else None
    processor = match[1] if match else platform.processor()
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in _PACKAGES)
    machine = f"{os.cpu_count()} cores of {processor} ({platform.system()}, {platform.machine()})"
    return f"Measured on {machine} with Python {platform.python_version()}, {versions}."


def _find_region(page: str, name: str) -> slice:
    start_marker, end_marker = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
    if not (match := re.search(f"{start_marker}(.*?){end_marker}", page, re.DOTALL)):
        raise ValueError(f"The page has no region between {start_marker} and {end_marker}.")
    return slice(*match.span(1))


def read_region(page: str, name: str) -> str:
    return page[_find_region(page, name)].strip()


def write_regions(path: Path, regions: dict[str, str]) -> None:
    page = path.read_text()
    for name, text in regions.items():
        region = _find_region(page, name)
        page = f"{page[: region.start]}\n\n{text}\n\n{page[region.stop :]}"
    path.write_text(page)


def build_headline(page: str) -> str:
    """Summarise the tables of docs/performance.md for the README, so that the two cannot disagree."""
    cpu_rows = [row for row in parse_table(read_region(page, "ratios")) if row["Metric"] == "CPU"]
    cpu_ratios = [float(row["Best peer / callstream"][:-1]) for row in cpu_rows]
    cost_ratios = [float(row["Cheapest peer / callstream"][:-1]) for row in parse_table(read_region(page, "cost"))]
    limit_rows = parse_table(rate_limits := read_region(page, "rate-limits"))
    run_count = int(re.findall(r"(\d+) concurrent runs", rate_limits)[0])
    limit, runners_by_outcome = limit_rows[0]["Limit"], defaultdict(list)
    for row in limit_rows:
        if row["Limit"] == limit:
            failed_count = int(row["Failed runs"])
            outcome = f"{run_count - failed_count}" if failed_count else f"all, in {row['Time']}"
            runners_by_outcome[outcome].append(row["Runner"])
    outcomes = "; ".join(f"{', '.join(names)}: {outcome}" for outcome, names in runners_by_outcome.items())
    return (
        f"- **CPU:** on {len(cpu_ratios)} workloads against a scripted model, with every library at its defaults, the\n"
        f"  fastest peer takes {min(cpu_ratios):.1f} to {max(cpu_ratios):.1f} times callstream's CPU time.\n"
        "- **Cost (simulated):** with its prompt caching on, the cheapest peer is billed "
        f"{min(cost_ratios):.1f} to {max(cost_ratios):.1f} times callstream's\n"
        "  input tokens. The difference comes from concurrent runs that start on a cold cache.\n"
        f"- **Runs finished under a rate limit (simulated):** of {run_count} concurrent runs at {limit},\n  {outcomes}."
    )
