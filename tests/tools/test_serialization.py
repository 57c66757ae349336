"""A result keeps its labels, survives an unserializable field, and is read only up to `result_chars`."""

import collections
import dataclasses
import datetime
import email
import email.message
import functools
import itertools
import json
import os
import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing
from http.cookies import SimpleCookie
from pathlib import PurePosixPath
from types import SimpleNamespace
from typing import Annotated, Any, NamedTuple
from xml.etree import ElementTree

import httpx2
import numpy as np
import pandas as pd
import polars as pl
import pydantic
import pytest
import sqlalchemy
from support import call_once, get_result_contents, make_agent

from callstream import Document, Limits, tool
from callstream._tools.containers import collect_types
from callstream.testing import Call

pytestmark = pytest.mark.filterwarnings("error")

MARKER = "[... remaining items not read ...]"


class Point(NamedTuple):
    x: int
    y: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Box:
    content: Any


@pydantic.dataclasses.dataclass
class ValidatedBox:
    content: Any


class Route(pydantic.BaseModel, extra="allow"):
    stops: list[Point] = pydantic.Field(serialization_alias="waypoints")
    home: Annotated[Point, pydantic.PlainSerializer(lambda point: "masked", when_used="json")] = Point(5, 6)
    token: pydantic.SecretStr = pydantic.SecretStr("secret")
    internal: str = pydantic.Field("secret", exclude=True)
    thumbnail: bytes = b""


class Reading(pydantic.BaseModel):
    time: Any = pd.NaT

    @pydantic.computed_field(alias="at")
    def position(self) -> Point:
        return Point(1, 2)


class Page(pydantic.BaseModel):
    numbers: Iterable[int]


def get_result_block(value, **options):
    return call_once(tool(lambda: value, name="get_value"), **options)[0]


def get_json(value):
    result = get_result_block(value)
    assert not result.get("is_error"), result
    return json.loads(result["content"])


def make_table(columns, *rows):
    return {"columns": columns, "rows": list(rows)}


POINT = {"x": 1, "y": 2}
SALES = pd.DataFrame({"shop": ["A", "B", "A"], "year": [2025, 2025, 2026], "total": [1.5, 2.0, 4.0]})


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"a": [(Point(0, Point(1, 2)),)]}, {"a": [[{"x": 0, "y": POINT}]]}),
        (Box({Point(1, 2)}), {"content": [POINT]}),
        (ValidatedBox(Point(1, 2)), {"content": POINT}),
        (pydantic.RootModel[dict[str, Point]]({"a": Point(1, 2)}), {"a": POINT}),
        ({Point(1, 2): 3}, {'{"x":1,"y":2}': 3}),
        (collections.deque([Point(1, 2)]), [POINT]),
        (Point(1, iter([Point(1, 2)])), {"x": 1, "y": [POINT]}),
        (Page(numbers=[1, 2]), {"numbers": [1, 2]}),
        (ValidatedBox(Point(1, np.array([2, 3]))), {"content": {"x": 1, "y": [2, 3]}}),
        (ValidatedBox(os.terminal_size((80, 24))), {"content": {"columns": 80, "lines": 24}}),
        (datetime.date(2020, 1, 1).isocalendar(), {"year": 2020, "week": 1, "weekday": 3}),
        (SimpleCookie("theme=dark; Path=/"), {"theme": {"value": "dark", "path": "/"}}),
        (ValidatedBox(SimpleCookie("theme=dark")), {"content": {"theme": {"value": "dark"}}}),
        (SimpleNamespace(path=PurePosixPath("/a")), {"path": "/a"}),
        (frozendict(numbers=iter([1, 2])), {"numbers": [1, 2]}),
        ({"tags": set(), "owner": object()}, {"tags": [], "owner": "[omitted: object is not serializable]"}),
        (sqlalchemy.make_url("postgresql://app:secret@db/shop"), "postgresql://app:***@db/shop"),
        (ValidatedBox(sqlalchemy.make_url("mysql://app:secret@db")), {"content": "mysql://app:***@db"}),
        (Reading(), {"time": None, "at": POINT}),
        (SALES[["year"]].dtypes, make_table(["index", "value"], ["year", "int64"])),
        (pl.DataFrame({"a": [1]}).schema, {"a": "Int64"}),
        (httpx2.QueryParams("a=1&a=2"), [["a", "1"], ["a", "2"]]),
        (SALES.groupby("shop").total.sum(), make_table(["shop", "total"], ["A", 5.5], ["B", 2.0])),
        (pd.Series({"a": 1}), make_table(["index", "value"], ["a", 1])),
        (SALES[:1], make_table(["shop", "year", "total"], ["A", 2025, 1.5])),
        (SALES[:0], make_table(["shop", "year", "total"])),
        (SALES[2:], make_table(["index", "shop", "year", "total"], [2, "A", 2026, 4.0])),
        (SALES[:1].set_index(["shop", "year"]), make_table(["shop", "year", "total"], ["A", 2025, 1.5])),
        (SALES[:1].set_index(["shop", "year"]).index, make_table(["shop", "year"], ["A", 2025])),
        (
            SALES.pivot(index="shop", columns="year", values="total"),
            {"column_levels": ["year"], **make_table(["shop", 2025, 2026], ["A", 1.5, 4.0], ["B", 2.0, "NaN"])},
        ),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), make_table(["a", "a"], [1, 2])),
        (
            pd.DataFrame({"day": pd.to_datetime(["2027-01-04", None]), "count": pd.array([None, 1], dtype="Int64")}),
            make_table(["day", "count"], ["2027-01-04T00:00:00", None], [None, 1]),
        ),
        ({pd.Period("2027-01"): pd.Timedelta(hours=1)}, {"2027-01": "P0DT1H0M0S"}),
        (pl.DataFrame({"a": [1, None], "b": [{"c": 2}] * 2}), make_table(["a", "b"], [1, {"c": 2}], [None, {"c": 2}])),
        (pl.Series("total", [1]), make_table(["total"], [1])),
        ({np.int64(1): np.eye(2, dtype=int), "b": np.float64(0.5)}, {"1": [[1, 0], [0, 1]], "b": 0.5}),
        (np.array([(1, 2)], dtype=[("x", "i4"), ("y", "i4")]), [POINT]),
        (np.array(["2027-01-04", "NaT"], dtype="M8[ns]"), ["2027-01-04T00:00:00.000000000", None]),
        (np.ma.array([1, 2], mask=[False, True]), [1, None]),
    ],
)
def test_value_keeps_its_labels(value, expected):
    assert get_json(value) == expected


def test_struct_sequence_keeps_its_field_names():
    assert get_json(time.gmtime(0))["tm_year"] == 1970


def test_model_keeps_its_serialization_rules_beside_named_tuples_and_binary_data():
    route = Route(stops=[Point(1, 2)], thumbnail=b"\xff", table=pl.Series("a", [1]), handle=object())
    assert get_json(route) == {
        "waypoints": [POINT],
        "home": "masked",
        "token": "**********",
        "thumbnail": "[omitted: bytes of length 1 is not UTF-8 text]",
        "table": make_table(["a"], [1]),
        "handle": "[omitted: object is not serializable]",
    }


def test_named_tuple_that_a_serializer_reorders_is_not_mislabeled():
    class Marker(pydantic.BaseModel):
        position: Annotated[Point, pydantic.PlainSerializer(lambda point: [point.y, point.x])]

    assert get_json(Marker(position=Point(1, 2))) == {"position": [2, 1]}


def test_unserializable_part_does_not_discard_the_blocks_beside_it():
    document, note = get_result_block([Document("Text."), object()])["content"]
    assert (document["source"]["data"], note["text"]) == ("Text.", "[omitted: object is not serializable]")


def test_database_rows_keep_their_column_names():
    engine = sqlalchemy.create_engine("sqlite://", connect_args={"check_same_thread": False})
    query = sqlalchemy.text("select 1 as x, 2 as y")
    with engine.connect() as connection:
        values = [connection.execute(query), connection.execute(query).all(), connection.execute(query).mappings()]
        values.append(connection.connection.driver_connection.execute(query.text))  # A DB-API cursor.
        assert get_json(values) == [[POINT]] * 4
    engine.dispose()


def test_email_keeps_headers_and_decoded_parts():
    message = email.message.EmailMessage()
    message["Subject"] = "Grüße"
    message.set_content("Zahlung fällig.", charset="latin-1", cte="base64")
    message.add_attachment(b"\xff\x00", "application", "pdf", filename="invoice.pdf")
    for variant in (message, email.message_from_bytes(message.as_bytes())):
        result = get_json(variant)
        text, attachment = result["body"]
        assert (result["headers"]["Subject"], text["body"]) == ("Grüße", "Zahlung fällig.\n")
        assert "invoice.pdf" in attachment["headers"]["Content-Disposition"] and "omitted" in attachment["body"]


@pytest.mark.parametrize("body", ["Grüße", "東京"])
def test_email_parsed_from_text_keeps_its_body(body):
    assert get_json(email.message_from_string(f"Subject: {body}\n\n{body}")) == {
        "headers": {"Subject": body},
        "body": body,
    }
    assert get_json(email.message_from_bytes(f"Subject: {body}\n\n{body}".encode())) == {
        "headers": {"Subject": body},
        "body": body,
    }


@pytest.mark.parametrize(
    "value",
    [ElementTree.fromstring("<a>text</a>"), SALES.groupby("shop"), pl.LazyFrame({"a": [1]}), KeyError("secret")],
)
def test_unsupported_type_is_named(value):
    result = get_result_block(value)
    assert result["is_error"] and type(value).__name__ in result["content"]
    assert get_json({"id": 7, "value": value}) == {
        "id": 7,
        "value": f"[omitted: {type(value).__name__} is not serializable]",
    }


def test_circular_field_is_omitted():
    node = {"name": "root", "children": iter([1])}
    node["parent"] = parent = {"name": "parent"}
    parent["self"] = parent
    assert get_json(node)["parent"] == {"name": "parent", "self": "[omitted: circular reference to dict]"}


def test_densely_linked_graph_and_deep_nesting_are_rejected():
    nodes = [{"id": index} for index in range(30)]
    for node in nodes:
        node["neighbors"] = list(nodes)
    assert get_result_block(nodes)["is_error"]

    def nest_forever():
        yield nest_forever()

    assert get_result_block(nest_forever())["is_error"]


async def count_async():
    for number in itertools.count():
        yield number


@pytest.mark.anyio
@pytest.mark.parametrize("source", ["sync_handler", "async_handler"])
@pytest.mark.parametrize(
    "make_value",
    [
        itertools.count,
        count_async,
        lambda: itertools.repeat(""),
        lambda: {"a": [Box(count_async())]},
        lambda: (itertools.count() for _ in itertools.count()),
        lambda: (count_async() for _ in range(2)),
        lambda: Page(numbers=itertools.count()),
        lambda: itertools.repeat(Document("text")),
        lambda: range(10**15),
        lambda: np.broadcast_to(0, (10**6, 10**6)),
    ],
)
async def test_endless_value_is_read_only_up_to_result_chars(make_value, source):
    async def get_value_async():
        return make_value()

    handler = tool(get_value_async if source == "async_handler" else lambda: make_value(), name="get_value")
    agent, api = make_agent(Call("get_value"), "Ok.", tools=[handler], limits=Limits(result_chars=600))
    await agent.run("Go.")
    (content,) = get_result_contents(api.requests[1])
    assert MARKER in content if isinstance(content, str) else "left out" in json.dumps(content[-1])


def test_generator_is_closed_at_the_limit_and_a_finite_one_is_complete():
    log = []

    def iterate_lines():
        try:
            while True:
                log.append("line")
                yield "x" * 99
        finally:
            log.append("closed")

    get_result_block(iterate_lines(), limits=Limits(result_chars=1000))
    assert log == ["line"] * 11 + ["closed"]
    assert get_result_block(iter([1] * 499), limits=Limits(result_chars=999))["content"] == str([1] * 499).replace(
        " ", ""
    )


def test_iterator_from_around_call_is_bounded():
    async def replace_result(call, proceed):
        return itertools.count()

    assert MARKER in get_result_block(None, around_call=replace_result, limits=Limits(result_chars=600))["content"]


def test_cursor_of_a_write_gives_its_row_count():
    engine = sqlalchemy.create_engine("sqlite://", connect_args={"check_same_thread": False})
    with engine.connect() as connection, closing(sqlite3.connect(":memory:", check_same_thread=False)) as database:
        for execute in (connection.exec_driver_sql, database.execute):
            execute("CREATE TABLE orders (id)")
            assert get_json(execute("INSERT INTO orders VALUES (1), (2)")) == {"rowcount": 2}
            assert get_json(execute("SELECT id FROM orders WHERE id > 2")) == []
    engine.dispose()


def test_items_of_models_with_plain_fields_are_not_visited():
    class Order(pydantic.BaseModel):
        tags: list[str]

    class Envelope(pydantic.BaseModel):
        orders: list[Order]
        metadata: dict

    order = Order(tags=["new"])
    assert collect_types([order]) == {list, Order}
    assert get_json(Envelope(orders=[order], metadata={"at": Point(1, 2)})) == {
        "orders": [{"tags": ["new"]}],
        "metadata": {"at": POINT},
    }


def test_cached_property_of_a_model_is_neither_read_nor_sent():
    class Report(pydantic.BaseModel):
        title: Any

        @functools.cached_property
        def lines(self):
            return iter("ab")

    report = Report(title="Sales")
    assert next(report.lines) == "a"
    assert get_json([report]) == [{"title": "Sales"}] and next(report.lines) == "b"
