"""The stubs in docs/api.md match the code: every export, member and parameter, with its type and default."""

import annotationlib
import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import typing

import pytest
from support import ROOT

import callstream
from callstream import Agent, _agent, events, tool
from callstream._tools.tool import ToolOptions
from callstream.testing import Call, ScriptedAPI

REFERENCE = (ROOT / "docs" / "api.md").read_text()
MODULE_NAMES = [
    "callstream",
    *(f"callstream.{info.name}" for info in pkgutil.iter_modules(callstream.__path__) if info.name[0] != "_"),
]
OPTION_TYPES = {each.__name__: each for each in (_agent.RunOptions, _agent.ResumeOptions, ToolOptions)}
# Members without an underscore that only callstream's own modules, Temporal or pytest use.
INTERNAL_MEMBER_PATTERN = re.compile(
    r"""Context\.(call_scope|report_progress) | Result\.process_state | Usage\.(charges|from_response|with_fixed_cost)
    | Tool\.(accepts_caller|bind_handler|function|get_lock_key|input_schema|is_async|needs_instance|options)
    | Tool\.requires_approval | (Image|Document|SearchResult)\.block | AgentPlugin\.configure_worker
    | JournalSuite\.test_\w+ | \w+\.json_type""",
    re.VERBOSE,
)
# Users receive instances of these classes and of the events, and do not construct them.
UNCONSTRUCTED_CLASSES = {"Result", "StreamedRun", "SyncStreamedRun", "Tool", "RemoteRun", "Journal", "JournalSuite"}
EVENT_METHODS = {"to_dict", "to_json"}  # Described once, in prose.


def parse_stubs(reference, module_name):
    """Return the top-level definitions under the module's heading, by name."""
    section = reference.partition(f"\n## `{module_name}`\n")[2].partition("\n## ")[0]
    source = "\n".join(re.findall(r"^```pyi\n(.*?)^```$", section, re.MULTILINE | re.DOTALL))
    return index_definitions(ast.parse(source).body)


def index_definitions(nodes):
    definitions = {}
    for node in nodes:
        match node:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                definitions[name] = node
            case ast.ClassDef(name) | ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                definitions[name] = node
    return definitions


def evaluate_node(node):
    return eval(ast.unparse(node), {"Literal": typing.Literal})


def get_annotations(owner):
    return annotationlib.get_annotations(owner, format=annotationlib.Format.STRING)


def get_exports(module):
    if module is events:
        return {each.__name__: each for each in (*typing.get_args(events.Event), events.Change)}
    exports = {name: getattr(module, name) for name in module.__all__ if name != "events"}
    return exports | (OPTION_TYPES if module is callstream else {})


def describe_parameters(function):
    """Return the name, kind, annotation and default of each parameter of a function or class."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    factories = {field.name: field.default_factory for field in fields if callable(field.default_factory)}
    return [
        (name, parameter.kind.name, parameter.annotation, factories[name]() if name in factories else parameter.default)
        for name, parameter in signature.parameters.items()
        if name != "self" and not INTERNAL_MEMBER_PATTERN.fullmatch(f"{function.__name__}.{name}")
    ]


def execute_stub(node):
    """Annotations are evaluated lazily, so the names in them need not exist."""
    namespace = {"dataclass": dataclasses.dataclass, "field": dataclasses.field}
    source = re.sub(r"(?m)^(    \w+: .*) = \{\}$", r"\1 = field(default_factory=dict)", ast.unparse(node))
    exec(source, namespace)
    return namespace[node.name]


def check_function(node, function):
    stub = execute_stub(node)
    assert describe_parameters(stub) == describe_parameters(function), node.name
    if node.name != "__init__":
        assert inspect.iscoroutinefunction(stub) == inspect.iscoroutinefunction(function), node.name
    if node.returns:
        assert ast.unparse(node.returns) == get_annotations(function)["return"], node.name


def get_members(cls):
    """Return each public member that callstream defines, with its annotation if it has one."""
    members = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("callstream"):
            members |= dict.fromkeys([*vars(owner), *getattr(owner, "__static_attributes__", ())]) | members
            members |= get_annotations(owner)
            properties = {name: value.fget for name, value in vars(owner).items() if isinstance(value, property)}
            members |= {name: get_annotations(getter)["return"] for name, getter in properties.items()}
    return {
        name: annotation
        for name, annotation in members.items()
        if name[0] != "_" and not INTERNAL_MEMBER_PATTERN.fullmatch(f"{cls.__name__}.{name}")
    }


def check_class(node, cls):
    stubs, members = index_definitions(node.body), get_members(cls)
    bases = {base.__name__: base for base in getattr(cls, "__orig_bases__", ()) + cls.__bases__}
    documented_names = stubs.keys() - {"__init__"}
    implied_names = set(EVENT_METHODS)
    for base in node.bases:
        assert base.id in bases, node.name
        implied_names |= get_members(bases[base.id]).keys() if inspect.isclass(bases[base.id]) else set()

    if constructor := stubs.pop("__init__", None):
        check_function(constructor, cls)
        implied_names |= {name for name, *_ in describe_parameters(cls)}
    elif node.decorator_list:
        assert describe_parameters(execute_stub(node)) == describe_parameters(cls), node.name
    else:
        is_exempt = issubclass(cls, Exception | dict) or cls.__module__ == events.__name__
        assert is_exempt or node.name in UNCONSTRUCTED_CLASSES, f"The constructor of {node.name} is not documented."
    assert documented_names <= members.keys() <= documented_names | implied_names, node.name

    for name, stub in stubs.items():
        if isinstance(stub, ast.AnnAssign):
            assert members[name] in (None, ast.unparse(stub.annotation)), f"{node.name}.{name}"
        elif isinstance(getattr(cls, name), property):
            assert members[name] == ast.unparse(stub.returns), f"{node.name}.{name}"
        else:
            check_function(stub, getattr(cls, name))


def check_module(reference, module_name):
    stubs, exports = parse_stubs(reference, module_name), get_exports(importlib.import_module(module_name))
    assert stubs.keys() == exports.keys()
    for name, node in stubs.items():
        if isinstance(node, ast.Assign):
            assert evaluate_node(node.value) == exports[name], name
        elif isinstance(node, ast.ClassDef):
            check_class(node, exports[name])
        else:
            check_function(node, exports[name])


def get_documented_defaults(class_name):
    fields = parse_stubs(REFERENCE, "callstream")[class_name].body
    return {field.target.id: evaluate_node(field.value) for field in fields if field.value}


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_stubs_match_the_module(module_name):
    check_module(REFERENCE, module_name)


@pytest.mark.parametrize(
    ("original", "replacement"),
    [
        ("turns: int | None = 100", "turns: int | None = 99"),
        ("fallback_models: Iterable[str] = ()", "fallback_models: str = ()"),
        ("def definition(*, strict", "def definition(strict"),
        ("async def run(", "def run("),
        ("    stop_reason: str\n    run_id", "    run_id"),
        ("    partial_text: str", "    partial_text: str\n    removed_field: str"),
        ("    ends_run: bool = False\n", ""),
        ("class ContextOverflowError(ModelError)", "class ContextOverflowError(RunError)"),
        ("class ToolError(", "class RenamedError("),
        ("@dataclass\nclass Deny", "class Deny"),
    ],
)
def test_incorrect_stub_is_detected(original, replacement):
    assert original in REFERENCE
    with pytest.raises(AssertionError):
        check_module(REFERENCE.replace(original, replacement), "callstream")


def test_documented_option_defaults_equal_omitted_options():
    """A TypedDict has no defaults to inspect, so compare the behaviour."""

    def get_number() -> int:
        return 1

    def observe_run(tool_options, run_options):
        number_tool = tool(get_number, **tool_options)
        api = ScriptedAPI(Call("get_number", id="toolu_1"), "Done.")
        agent = Agent("claude-opus-4-8", tools=[number_tool], client=api.client())
        agent.run_sync("Go.", **run_options)
        agent.with_options(tools=[get_number]).as_tool("child", "", **tool_options)  # Raises for idempotent=True.
        return api.requests, number_tool.timeout, number_tool.read_only, number_tool.get_lock_key({}, None)

    defaults = get_documented_defaults("ToolOptions"), get_documented_defaults("RunOptions")
    assert observe_run(*defaults) == observe_run({}, {})
