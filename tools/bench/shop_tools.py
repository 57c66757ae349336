"""The twelve tools that every runner declares."""

from typing import Any, Literal

import anyio
from pydantic import BaseModel

executed_markers: list[str] = []
"""One argument of each executed call, or its length, for `Workload.verify_calls`."""


class Point(BaseModel):
    x: int
    y: int


class Row(BaseModel):
    id: int
    name: str
    at: Point


def record_call(marker: object) -> str:
    executed_markers.append(str(marker))
    return f"Done: {marker}. " + "The record is in order and nothing more is owed. " * 4


async def find_order(reference: str, include_items: bool = False) -> str:
    """Look up an order by its reference."""
    return record_call(reference)


async def search_catalogue(query: str, limit: int = 10) -> str:
    """Search the catalogue."""
    return record_call(query)


async def set_status(reference: str, status: Literal["open", "paid", "shipped"]) -> str:
    """Change the status of an order."""
    return record_call(reference)


async def write_file(path: str, content: str) -> str:
    """Write a text file."""
    return record_call(len(content))


async def save_rows(rows: list[Row]) -> str:
    """Save rows to the stock table."""
    return record_call(len(rows))


async def fetch_report(title: str, seconds: float) -> str:
    """Fetch a report from a slow service."""
    await anyio.sleep(seconds)
    return record_call(title)


async def read_file(path: str) -> str:
    """Read a text file."""
    return record_call(path)


async def list_files(directory: str, recursive: bool = False) -> str:
    """List the files in a directory."""
    return record_call(directory)


async def refund_order(reference: str, cents: int, reason: str) -> str:
    """Refund part or all of an order."""
    return record_call(reference)


async def send_mail(to: list[str], subject: str, body: str) -> str:
    """Send an email."""
    return record_call(subject)


async def convert_amount(amount: float, source: str, target: str) -> str:
    """Convert an amount between currencies."""
    return record_call(amount)


async def locate_article(sku: str, near: Point) -> str:
    """Find the nearest shelf that holds an article."""
    return record_call(sku)


TOOLS: list[Any] = [find_order, search_catalogue, set_status, write_file, save_rows, fetch_report]
TOOLS += [read_file, list_files, refund_order, send_mail, convert_amount, locate_article]
READ_ONLY_TOOLS = {find_order, search_catalogue, fetch_report, read_file, list_files, convert_amount, locate_article}
