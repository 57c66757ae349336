"""Every kind of callable as a tool. Annotations are postponed throughout."""

from __future__ import annotations

import functools
import inspect
import math
import typing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, NotRequired, TypeAliasType, Unpack

import pytest
from pydantic import BaseModel, ConfigDict, Field, with_config
from support import MODEL, call_once, make_agent

from callstream import Agent, Context, Tool, ToolDefinitionError, tool
from callstream.testing import Call

if TYPE_CHECKING:
    from sqlite3 import Connection


def call_tool(function, input=None):
    result, definition = call_once(function, input)
    assert not result.get("is_error"), result
    return result["content"], list(definition["input_schema"]["properties"])


class Desk:
    class Note(BaseModel):
        text: str

    def __init__(self, name):
        self.name = name

    @tool
    async def greet(self, ctx: Context[Desk], who: str) -> Desk:
        return f"{self.name} greets {who}"

    def plain(self, note: Note) -> str:
        return self.name + note.text

    @tool
    @staticmethod
    def static(who: str) -> str:
        return who

    @tool
    @classmethod
    def below(cls, who: str) -> str:
        return cls.__name__ + who

    @classmethod
    @tool
    def above(cls, who: str) -> str:
        return cls.__name__ + who

    async def __call__(self, who: str) -> str:
        """Call the desk."""
        return self.name + who


def test_methods_bind_to_their_own_instance():
    assert call_tool(Desk("a").greet, {"who": "x"}) == ("a greets x", ["who"])
    assert call_tool(Desk("b").greet, {"who": "x"}) == ("b greets x", ["who"])
    assert call_tool(Desk("a").plain, {"note": {"text": "x"}}) == ("ax", ["note"])
    assert call_tool(Desk.static, {"who": "x"}) == call_tool(Desk("a").static, {"who": "x"}) == ("x", ["who"])
    assert call_tool(Desk.below, {"who": "x"}) == call_tool(Desk.above, {"who": "x"}) == ("Deskx", ["who"])
    assert call_tool(tool(Desk("a").greet, name="hello"), {"who": "x"}) == ("a greets x", ["who"])
    assert Desk.below("x") == "Deskx"


def test_a_callable_object_is_named_after_its_class():
    result, definition = call_once(Desk("a"), {"who": "x"})
    assert (result["content"], definition["name"], definition["description"]) == ("ax", "Desk", "Call the desk.")


def test_partial_arguments_are_hidden_and_cannot_be_overridden():
    def query(db: Connection, sql: str, *, token: str, **more: int) -> str:
        """Run a query."""
        return f"{db} {sql} {token} {more}"

    bound = functools.partial(query, "db", token="secret")
    result, definition = call_once(bound, {"sql": "q", "rows": 1})
    assert result["content"] == "db q secret {'rows': 1}"
    assert (definition["name"], definition["description"]) == ("query", "Run a query.")
    assert "secret" not in str(definition)
    assert call_once(bound, {"sql": "q", "token": 5})[0]["content"].endswith("token: is not a known key")


def test_wrapped_functions_keep_their_signature():
    @wrap_function
    async def double(number: int) -> int:
        return number * 2

    @functools.cache
    def triple(number: int) -> int:
        return number * 3

    assert call_tool(double, {"number": 2}) == ("4", ["number"])
    assert call_tool(triple, {"number": 2}) == ("6", ["number"])


def test_every_kind_of_parameter():
    def every(a: int, /, b: int = 2, *rest: int, ctx: Context[Connection], c: int, d: int = 4) -> list:
        return [a, b, rest, c, d, ctx.call_id != ""]

    assert call_tool(every, {"a": 1, "c": 3}) == ("[1,2,[],3,4,true]", ["a", "b", "rest", "c", "d"])
    assert call_tool(every, {"a": 1, "c": 3, "rest": [8, 9]})[0] == "[1,2,[8,9],3,4,true]"


def test_any_parameter_name_is_supported():
    def names(_private: int, model_config: int, schema: int, self: int, größe: int, 名前: int) -> int:
        return _private + model_config + schema + self + größe + 名前

    keys = ["_private", "model_config", "schema", "self", "gro_e", "key"]
    assert call_tool(names, dict.fromkeys(keys, 1)) == ("6", keys)


def test_fields_aliases_and_defaults():
    unset = object()

    def send(
        sender: Annotated[str, Field(alias="from", description="Who.")],
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        count: int = Field(3, ge=1),
        size: Annotated[int, Field(default=1, le=9)] = 2,
        limit: float = math.inf,
        marker: str = unset,
    ) -> list:
        return [sender, tags, count, size, limit > 1e300, marker is unset]

    result, definition = call_once(send, {"from": "ada"})
    assert result["content"] == '["ada",[],3,2,true,true]'
    schema = definition["input_schema"]
    assert schema["required"] == ["from"]
    assert schema["properties"]["from"] == {"type": "string", "description": "Who."}
    assert schema["properties"]["size"] == {
        "type": "integer",
        "default": 2,
        "description": 'Must also satisfy: {"maximum":9}',
    }


def test_local_types_and_standard_typed_dicts():
    class Size(typing.TypedDict):
        width: int
        height: NotRequired[int]

    @dataclass
    class Box:
        size: Size

    class Extras(typing.TypedDict, total=False):
        colour: str

    def pack(box: Box, **extras: Unpack[Extras]) -> list:
        return [type(box).__name__, box.size, extras]

    assert call_tool(pack, {"box": {"size": {"width": 1}}}) == ('["Box",{"width":1},{}]', ["box", "colour"])


GOOGLE = """Find it.

    More words.

    Args:
        query: What to
            look for.

    Returns:
        The hits.
    """
NUMPY = """Find it.

    More words.

    Parameters
    ----------
    query : str
        What to
        look for.

    Returns
    -------
    list
        The hits.
    """
SPHINX = """Find it.

    More words.

    :param query: What to
        look for.
    :returns: The hits.
    """


@pytest.mark.parametrize(
    ("docstring", "returns"),
    [
        (GOOGLE, "Returns:\n    The hits."),
        (NUMPY, "Returns\n-------\nlist\n    The hits."),
        (SPHINX, ":returns: The hits."),
    ],
)
@pytest.mark.parametrize(
    "more", ["", "Never under /etc.", "Warning:\n    Final.", ".. warning:: Final.", "Raises:\n    KeyError: If gone."]
)
def test_only_parameter_descriptions_are_extracted(docstring, returns, more):
    def find(query: str) -> None: ...

    find.__doc__ = inspect.cleandoc(docstring).replace(returns, f"{more}\n\n{returns}")
    definition = tool(find).definition()
    assert definition["description"] == "\n\n".join(filter(None, ["Find it.", "More words.", more, returns]))
    assert definition["input_schema"]["properties"]["query"]["description"] == "What to\nlook for."


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Move.\n\nParameters\n----------\nx, y : int\n    Pixels.", "Move."),
        ("Args:\n    x (tuple(int)): Pixels.\n    y:\n        Pixels.", ""),
        ("Move.\n\nArgs:\n    x: Pixels.\n    Note: Slow.\n    y: Pixels.", "Move.\n\nArgs:\n    Note: Slow."),
        ("Move.\n\n:param int x: Pixels.\n:param y: Pixels.\n:type y: int", "Move."),
        ("Move.\n\nArgs:\n    - `x`: Pixels.\n    - `y`: Pixels.", "Move."),
        ("Parameters\n---\nz\n    Unused.\nx, y\n    Pixels.", "Parameters\n---\nz\n    Unused."),
        ("Args:\n    x, y: Pixels.\n\nAttributes:\n    x: Last.", "Attributes:\n    x: Last."),
        (
            "Returns:\n    Attributes:\n        x: New.\nArgs:\n    x, y: Pixels.",
            "Returns:\n    Attributes:\n        x: New.",
        ),
    ],
)
def test_parameter_description_styles(docstring, description):
    def move(x: int, y: int) -> None: ...

    move.__doc__ = docstring
    target = tool(move)
    assert target.description == description
    assert [each["description"] for each in target.definition()["input_schema"]["properties"].values()] == [
        "Pixels."
    ] * 2


@pytest.mark.parametrize(
    ("docstring", "description", "note"),
    [
        ("Args:\n    x: How far,\n    in pixels.", "", "How far,\nin pixels."),
        ("Args:\n    x: See\n    https://example.com/x", "", "See\nhttps://example.com/x"),
        ("Args:\n    x: Keys.\n        Parameters:\n            x: Inner.", "", "Keys.\nParameters:\n    x: Inner."),
        ("Args:\n    x (never negative)", "Args:\n    x (never negative)", None),
        ("Parameters\n---\nx : how far to go", "Parameters\n---\nx : how far to go", None),
    ],
)
def test_no_text_of_a_docstring_is_lost(docstring, description, note):
    def move(x: int) -> None: ...

    move.__doc__ = f"Move.\n\n{docstring}"
    target = tool(move)
    assert target.description == f"Move.\n\n{description}".strip()
    assert target.definition()["input_schema"]["properties"]["x"].get("description") == note


def test_a_model_as_a_tool_is_described_by_its_own_docstring():
    class Ticket(BaseModel):
        """Open a ticket."""

        title: str

    assert tool(Ticket).description == "Open a ticket."


def test_a_wrapper_may_collect_the_items_of_a_generator():
    def count(to: int):
        yield from range(to)

    assert call_tool(functools.wraps(count)(lambda to: sum(count(to))), {"to": 4}) == ("6", ["to"])


def test_dash_after_a_class_escape_is_literal():
    schema = {"type": "object", "properties": {"host": {"type": "string", "pattern": r"^[\w-.]+$"}}}
    ping = Tool.from_schema("ping", "", schema, lambda input: input["host"])
    assert call_tool(ping, {"host": "a-b.c"}) == ("a-b.c", ["host"])
    assert call_once(ping, {"host": "a/b"})[0]["is_error"]
    assert "pattern" not in ping.definition()["input_schema"]["properties"]["host"]


def wrap_function(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def query(db: str, sql: str, token: str) -> str:
    """Run a query."""
    return f"{db} {sql} {token}"


BOUND = functools.partial(query, "db", token="secret")
BOUND_TOKEN = functools.partial(query, functools.Placeholder, functools.Placeholder, "secret")


@pytest.mark.parametrize(
    "function",
    [
        wrap_function(BOUND),
        functools.cache(BOUND),
        functools.update_wrapper(functools.partial(BOUND), query),
        functools.partial(wrap_function(functools.partial(query, token="secret")), "db"),
        functools.partial(tool(query), "db", token="secret"),
    ],
)
def test_bound_values_stay_hidden_under_any_layers(function):
    result, definition = call_once(function, {"sql": "q"})
    assert (result["content"], definition["description"]) == ("db q secret", "Run a query.")
    assert list(definition["input_schema"]["properties"]) == ["sql"]
    assert call_once(function, {"sql": "q", "token": "mine"})[0]["is_error"]


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (functools.partial(query, functools.Placeholder, "q"), {"db": "db", "token": "secret"}),
        (functools.partial(query, functools.Placeholder, functools.Placeholder, "secret"), {"db": "db", "sql": "q"}),
        (
            functools.partial(wrap_function(functools.partial(query, functools.Placeholder, "q")), "db"),
            {"token": "secret"},
        ),
        (functools.partial(wrap_function(BOUND_TOKEN), functools.Placeholder, "q"), {"db": "db"}),
    ],
)
def test_placeholder_leaves_its_parameter_unbound(function, arguments):
    assert call_tool(function, arguments) == ("db q secret", list(arguments))
    assert tool(function).definition()["input_schema"]["required"] == list(arguments)


def test_placeholder_in_varargs_is_rejected():
    def add(*numbers: int) -> int: ...

    with pytest.raises(ToolDefinitionError, match="Placeholder"):
        tool(functools.partial(add, functools.Placeholder, 1))


def test_annotated_string_is_the_description():
    class Retry(BaseModel):
        count: Annotated[int, "Attempts."] = Field(1, alias="n")

    @dataclass
    class Window:
        width: Annotated[int, "Pixels."]

    def wait(
        delay: Annotated[int, Field(description="Explicit."), "Ignored."],
        jitter: Annotated[float, "A fraction."] | None,
        timeout: Annotated[int, "In milliseconds."],
        retry: Retry,
        window: Window,
    ) -> None:
        """Wait.

        Args:
            timeout: The upper bound.
        """

    schema = tool(wait).definition()["input_schema"]
    descriptions = [node.get("description") for node in schema["properties"].values()]
    assert descriptions[:3] == ["Explicit.", "A fraction.", "The upper bound.\n\nIn milliseconds."]
    assert schema["$defs"]["Retry"]["properties"]["n"]["description"] == "Attempts."
    assert schema["$defs"]["Window"]["properties"]["width"]["description"] == "Pixels."


@tool(name="erase", description="Careful.", approval=lambda force=False: force, timeout=5)
def wipe(disk: str, force: bool = False) -> str:
    return disk


@pytest.mark.parametrize(
    ("function", "input", "pauses"),
    [
        (functools.partial(wipe, force=True), {"disk": "a"}, True),
        (wrap_function(functools.partial(wipe, "a", True)), {}, True),
        (wrap_function(wipe), {"disk": "a", "force": True}, True),
        (functools.partial(wipe, force=False), {"disk": "a"}, False),
        (
            wrap_function(Tool.from_schema("erase", "Careful.", {}, len, approval=lambda disk: disk, timeout=5)),
            {"disk": "a"},
            True,
        ),
    ],
)
def test_a_partial_or_wrapper_of_a_tool_keeps_its_options(function, input, pauses):
    target = tool(function, name="erase")
    assert (target.description, target.timeout) == ("Careful.", 5)
    agent, _ = make_agent(Call("erase", input), "Done.", tools=[target])
    assert bool(agent.run_sync("Go.").pending) == pauses


def test_a_wrapper_cannot_hide_an_argument_from_an_inherited_approval():
    forced = wrap_function(wipe)
    assert tool(forced).name == "erase"
    forced.__signature__ = inspect.signature(lambda disk: None)
    with pytest.raises(ToolDefinitionError, match="hides 'force' from the approval"):
        tool(forced)


def test_mutable_default_is_not_copied():
    seen = []

    def note(text: str, into: list[str] = seen) -> None:
        into.append(text)

    assert call_once(note, {"text": "a"})[1]["input_schema"]["properties"]["into"]["default"] == []
    assert seen == ["a"]


def test_the_instance_may_have_any_name():
    class Till:
        @tool
        def add(this, a: int) -> str:
            return f"{type(this).__name__} {a}"

        @staticmethod
        @tool
        def static(a: int) -> int:
            return a

    assert call_tool(Till().add, {"a": 1}) == ("Till 1", ["a"])
    assert call_tool(Till().static, {"a": 1}) == ("1", ["a"])


type Ctx = Context[int]


class Boxed[T](typing.TypedDict):
    value: T


@with_config(ConfigDict(str_to_lower=True))
class Lowered(typing.TypedDict):
    value: str


class Aliased(typing.TypedDict):
    value: int


class Renamed(typing.TypedDict):
    value: int


def test_generic_configured_and_aliased_typed_dicts():
    Rows, New = TypeAliasType("Rows", list[Aliased]), typing.NewType("New", Renamed)

    def take(ctx: Ctx, a: Boxed[int], b: Lowered, c: Rows, d: New) -> list:
        return [a["value"], b["value"], c[0]["value"], d["value"]]

    input = {"a": {"value": "1"}, "b": {"value": "AB"}, "c": [{"value": 2}], "d": {"value": 3}}
    assert call_tool(take, input) == ('[1,"ab",2,3]', list(input))


def test_type_parameters_under_postponed_annotations():
    def first[Item](items: list[Item]) -> None: ...

    class Repo[Item]:
        def put(self, item: Item) -> None: ...

    assert call_tool(first, {"items": [1]})[1] == ["items"]
    assert call_tool(Repo().put, {"item": 1})[1] == ["item"]


def test_an_output_type_may_be_local_and_nested():
    @dataclass
    class Line:
        count: int

    @dataclass
    class Order:
        line: Line

    agent, _ = make_agent('[{"line": {"count": 1}}]', output=list[Order])
    assert agent.run_sync("Go.").output == [Order(Line(1))]


def test_tool_is_callable_as_its_function():
    @tool(eager_input_streaming=True)
    def add(a: int, b: int = 1) -> int:
        """Add."""
        return a + b

    assert (add(1), add.__name__, add.__doc__) == (2, "add", "Add.")
    assert add.definition()["eager_input_streaming"] is True


def unresolvable(db: Connection) -> None: ...
def opaque(desk: Desk) -> None: ...
def read_file(path: str) -> None: ...
def sum_counts(counts: dict[str, int]) -> None: ...
def generator():
    yield


async def async_rule(path): ...


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: tool(unresolvable), "'unresolvable'.*'db' cannot be resolved.*TYPE_CHECKING"),
        (lambda: tool(opaque), "'opaque'.*parameter 'desk'.*Context"),
        (lambda: tool(lambda: None), "'<lambda>'.*Pass name="),
        (lambda: tool(read_file, name="two words"), "letters, digits"),
        (lambda: tool(generator), "generator"),
        (lambda: tool("read_file"), "not callable"),
        (lambda: Tool.from_schema("t", "", {}, None), "not callable"),
        (lambda: Tool.from_schema("t", "", {}, generator), "generator"),
        (lambda: Tool.from_schema("t", "", {}, lambda: 1), "must take the input"),
        (lambda: Tool.from_schema("t", "", {}, lambda a, b: 1), "must take the input"),
        (lambda: tool(read_file, readonly=True), "'readonly' is not an option"),
        (lambda: tool(read_file, timeout=0), "positive"),
        (lambda: tool(read_file, lock=lambda pth: pth), "takes 'pth'.*path"),
        (lambda: tool(read_file, lock=async_rule), "async"),
        (lambda: tool(sum_counts, strict=True), "counts allows arbitrary keys.*drop strict=True"),
        (lambda: Agent(MODEL, tools=[read_file, read_file]), "Two tools are named 'read_file'"),
        (lambda: Agent(MODEL, tools=[Desk.greet]), "from an instance"),
        (lambda: Agent(MODEL, tools=[{"name": "x", "input_schema": {}}]), "from_schema"),
    ],
)
def test_invalid_tool_fails_at_definition(define, message):
    with pytest.raises(ToolDefinitionError, match=message):
        define()
