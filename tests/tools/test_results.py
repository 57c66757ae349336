import array
import contextlib
import datetime
import io
import itertools
import os
import sqlite3
import struct
import sys
import threading
import types

import pytest
from pydantic import BaseModel
from support import call_once, collect_events, filter_events, get_result_contents, make_agent

from callstream import Document, Image, Limits, SearchResult, ToolError, events, tool
from callstream.testing import Call


class Order(BaseModel):
    day: datetime.date


def make_png(width=1, height=1):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, height)


def get_result_block(make_value, **options):
    return call_once(tool(lambda: make_value(), name="get_value"), **options)[0]


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("text", "text"),
        (None, "(no output)"),
        (" \n", "(no output)"),
        ([], "[]"),
        (False, "false"),
        (Order(day=datetime.date(2027, 1, 4)), '{"day":"2027-01-04"}'),
        ({"x": float("nan")}, '{"x":"NaN"}'),
        ("bad \udcff name", "bad \ufffd name"),
        ({"files": ["bad \udcff"]}, '{"files":["bad \ufffd"]}'),
        ({"a": 1}.keys(), '["a"]'),
        ({"a": range(2), "b": {"a": 1}.values()}, '{"a":[0,1],"b":[1]}'),
        (types.MappingProxyType({"a": 1}), '{"a":1}'),
        (array.array("i", [1]), "[1]"),
        ({"bad \udcff": 1}.keys(), '["bad \ufffd"]'),
        ({"files": iter(["a", "\udcff", "b"])}, '{"files":["a","\ufffd","b"]}'),
        ([{"type": "image", "source": 1}], '[{"type":"image","source":1}]'),
    ],
)
def test_data_becomes_text(value, content):
    result = get_result_block(lambda: value)
    assert (result["content"], result.get("is_error")) == (content, None)


@pytest.mark.parametrize("value", [object(), b"\xff", {"nested": Image(make_png())}])
def test_unserializable_value_reports_that_the_call_ran(value):
    result = get_result_block(lambda: value)
    assert result["is_error"] and result["content"].startswith("The call ran, but")


@pytest.mark.parametrize(
    ("data", "media_type"),
    [
        (make_png(), "image/png"),
        (b"GIF89a\1\0\1\0", "image/gif"),
        (b"\xff\xd8\xff\xe0\0\4ab\xff\xc0\0\x0b\x08\0\1\0\1", "image/jpeg"),
        (b"RIFF\0\0\0\0WEBPVP8L\0\0\0\0\x2f\0\0\0\0", "image/webp"),
    ],
)
def test_images_get_the_media_type_of_their_bytes(data, media_type):
    text, image = get_result_block(lambda: ["Here:", Image(data)])["content"]
    assert (text, image["source"]["media_type"]) == ({"type": "text", "text": "Here:"}, media_type)


@pytest.mark.parametrize(
    "make_value",
    [
        lambda: Image(b"<svg/>"),
        lambda: Image(make_png(9000)),
        lambda: Image(make_png()[:18]),
        lambda: Document(b"text"),
    ],
)
def test_invalid_media_fails_its_own_call(make_value):
    assert get_result_block(make_value)["is_error"]


def test_media_is_read_from_a_path_or_file(tmp_path):
    path = tmp_path / "content"
    path.write_bytes(make_png())
    assert (
        Image(path).block
        == Image(io.BytesIO(make_png())).block
        == Image(bytearray(make_png())).block
        == Image(make_png()).block
    )
    with pytest.raises(ToolError, match="neither a PDF file nor UTF-8 text"):
        Document(path)
    with pytest.raises(TypeError, match=r"bytes, a pathlib\.Path or a binary file, got str"):
        Image(str(path))
    for content, expected in [(b"%PDF-1.7", b"%PDF-1.7"), ("Zoë".encode(), "Zoë"), ("Zoë".encode("utf-16"), "Zoë")]:
        path.write_bytes(content)
        assert Document(path).block == Document(expected).block
    os.truncate(path, 15_000_001)
    with pytest.raises(ToolError, match="exceeds the limit of 15,000,000 bytes"):
        Document(path)


def test_documents_and_search_results():
    search_result = SearchResult(source="kb/1", title="Refunds", text=["Thirty days.", ""], citations=True)
    assert get_result_block(lambda: [search_result])["content"] == [
        {
            "type": "search_result",
            "source": "kb/1",
            "title": "Refunds",
            "content": [{"type": "text", "text": "Thirty days."}],
            "citations": {"enabled": True},
        }
    ]
    text, note, pdf = get_result_block(lambda: [search_result, Document("Note"), Document(b"%PDF-1.7")])["content"]
    assert text == {"type": "text", "text": "Refunds\nkb/1\nThirty days."}
    assert (note["source"]["data"], pdf["source"]["media_type"]) == ("Note", "application/pdf")


@pytest.mark.anyio
async def test_long_result_is_truncated_for_the_model_only():
    full_text = "head" + "." * 300_000 + "tail"
    agent, api = make_agent(Call("get_value"), "Ok.", tools=[tool(lambda: full_text, name="get_value")])
    received, _ = await collect_events(agent.stream("Go."))
    (content,) = get_result_contents(api.requests[1])
    assert content.startswith("head") and content.endswith("tail") and "100,008 characters left out" in content
    assert len(content) < 200_100
    assert filter_events(events.ToolFinished, received)[0].value == full_text


def test_result_chars_applies_to_blocks_and_errors():
    def fail():
        raise ToolError("x" * 1000 + "\udcff")

    limits = Limits(result_chars=100)
    short, long = get_result_block(lambda: ["short", Document("x" * 1000)], limits=limits)["content"]
    assert short["text"] == "short" and long["source"]["data"].count("x") == 95
    assert len(get_result_block(fail, limits=limits)["content"]) < 200


def test_database_rows_keep_every_column():
    def fetch_rows():
        with contextlib.closing(sqlite3.connect(":memory:")) as db:
            db.row_factory = sqlite3.Row
            return [db.execute(sql).fetchone() for sql in ("select 1 a", "select 1 a, 2 a")]

    assert get_result_block(fetch_rows)["content"] == '[{"a":1},[["a",1],["a",2]]]'


def test_an_iterator_is_read_as_part_of_the_call():
    def iterate_pages():
        yield 1
        raise ToolError("Quota used up.")

    async def return_endless_iterator():
        return itertools.count()

    assert (
        get_result_block(lambda: (threading.current_thread() is threading.main_thread() for _ in "a"))["content"]
        == "[false]"
    )
    assert get_result_block(lambda: {"pages": iterate_pages()})["content"] == "Quota used up."
    assert call_once(tool(return_endless_iterator, timeout=0.01), limits=Limits(result_chars=None))[0][
        "content"
    ].startswith("Timed out after 0.01 s.")


def test_purely_circular_result_is_an_error():
    loop = []
    loop += [loop, loop]
    assert get_result_block(lambda: loop)["content"].startswith("The call ran, but")


def test_system_exit_in_async_handler_fails_only_its_call():
    async def call_exit():
        sys.exit(2)

    assert call_once(call_exit)[0]["content"] == "The tool failed with HandlerExited."


@pytest.mark.parametrize("size", [50, 5000])
def test_many_texts_and_their_markers_fit_result_chars(size):
    limits = Limits(result_chars=10_000)
    documents = get_result_block(lambda: [Document("x" * size)] * 1000, limits=limits)["content"]
    (search_result,) = get_result_block(
        lambda: SearchResult(source="s", title="t", text=["x" * size] * 1000), limits=limits
    )["content"]
    for texts in ([each["source"]["data"] for each in documents], [each["text"] for each in search_result["content"]]):
        assert 9_900 < len("".join(texts)) < 10_120
        assert f"{1000 - len(texts)} more texts left out" in texts[-1]
