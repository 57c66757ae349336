"""`Tool` and the `@tool` decorator."""

import copy
import functools
import inspect
import re
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, NoReturn, Self, TypedDict, Unpack, overload

from .._errors import ToolDefinitionError
from .._json import Json, to_json_value
from .._schema.normalization import SchemaError
from . import sdk
from .callable_info import CallableInfo
from .callbacks import ArgumentCallback
from .context import Context
from .inputs import Input, SchemaInput
from .signature import Signature

DEFAULT_TIMEOUT_SECONDS = 600.0

_NAME_PATTERN = re.compile(r"[a-zA-Z0-9_-]{1,128}")
_API_FIELDS = ("eager_input_streaming", "cache_control", "defer_loading", "allowed_callers", "input_examples")


class ToolOptions(TypedDict, total=False):
    strict: bool | None
    """True requires strict mode and False disables it. By default it is used if the schema can be expressed in it."""
    read_only: bool
    """The tool has no side effects, so a call may start while the reply is streaming, and may be repeated."""
    idempotent: bool
    """A call is safe to repeat with the same `ctx.idempotency_key`, so it is repeated after a crash."""
    approval: bool | Callable[..., object]
    """Pause the run before every call, or before each call for whose arguments this predicate returns true."""
    background: bool
    """The model continues while the call runs, and receives the result later."""
    external: bool
    """The handler never runs. The run pauses with the validated call, and the caller supplies the result."""
    ends_run: bool
    """A successful call finishes the run, with its value as `output` and no further request."""
    timeout: float | None
    """Timeout of one call, in seconds. The default is 600."""
    lock: str | Callable[..., object] | None
    """Calls with the same key run one at a time in this process, and in the model's order within a run."""
    eager_input_streaming: bool
    cache_control: Mapping[str, Any]
    defer_loading: bool
    allowed_callers: Sequence[str]
    input_examples: Sequence[Mapping[str, Any]]


class Tool[**P, R]:
    """A function that the model can call. Calling the tool directly calls the function, without validation."""

    def __init__(
        self, function: Callable[P, R], name: str, description: str, input: Input, options: ToolOptions
    ) -> None:
        """Use `tool` or `Tool.from_schema`."""
        target = CallableInfo(function)
        _check_handler(target)
        _check_options(function, options)
        self.function = self.__wrapped__ = function
        self.name = name
        self.description = to_json_value(description)
        self.options = options
        self.is_external = options.get("external", False)
        self.ends_run = options.get("ends_run", False)
        # An external call must not start speculatively: its result comes from the caller, after the reply is accepted.
        self.read_only = bool(options.get("read_only")) and not self.is_external
        self.timeout = options.get("timeout", DEFAULT_TIMEOUT_SECONDS)
        self.needs_instance = input.needs_instance
        self.is_async = target.is_async
        self.input_schema = input
        self._bind_arguments = input.build_binder(target)
        self._api_fields: Json = {key: to_json_value(value) for key, value in options.items() if key in _API_FIELDS}
        self._allowed_callers = {**(input.definition or {}), **self._api_fields}.get("allowed_callers", ["direct"])
        self.get_lock_key = self._build_rule("lock", options.get("lock"))
        self.requires_approval = self._build_rule("approval", options.get("approval"))
        self.not_strict_because = self._get_not_strict_reason()
        """The reason why this tool is never sent with `strict: true`, or None."""

        if not isinstance(name, str) or not _NAME_PATTERN.fullmatch(name):
            raise SchemaError("a name is 1 to 128 ASCII letters, digits, _ or -. Pass name=...")
        if input.definition and (name != input.definition["name"] or description):
            raise SchemaError("Anthropic defines its name and description. Omit name= and description=")
        if options.get("strict") and self.not_strict_because:
            raise SchemaError(
                f"it sets strict=True, but {self.not_strict_because}, which strict mode cannot express. "
                "Change that, or drop strict=True"
            )

    @staticmethod
    def from_schema[**Q, T](
        name: str,
        description: str,
        input_schema: Mapping[str, Any],
        handler: Callable[Q, T] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Tool[Q, T]:
        """Create a tool from a JSON Schema.

        `handler` receives the validated dict, preceded by a `Context` if its first parameter is annotated as one.
        It may be omitted only with `external=True`.
        """
        function: Any = _raise_missing_handler if handler is None else handler
        try:
            return Tool(function, name, description, SchemaInput(input_schema), options)
        except SchemaError as error:
            raise _make_definition_error(name, error) from error.__cause__

    def definition(self, *, strict: bool = True) -> Json:
        """Return the API definition: in strict mode if `strict` is true and the schema allows, else unmodified."""
        if self.input_schema.definition:
            return {**self.input_schema.definition, **self._api_fields}
        strict = strict and not self.not_strict_because
        schema = self.input_schema.strict_schema if strict else self.input_schema.schema
        description_field = {"description": self.description} if self.description else {}
        strict_field = {"strict": True} if strict else {}
        return {"name": self.name, **description_field, "input_schema": schema, **strict_field, **self._api_fields}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __set_name__(self, owner: type, name: str) -> None:
        """Rebuild the schema of a method whose first parameter is not `self`: that requires the owner class."""
        function = self.function
        is_defined_in_owner = inspect.isfunction(function) and function.__qualname__ == f"{owner.__qualname__}.{name}"
        if is_defined_in_owner and self.input_schema.argument_names and not self.needs_instance:
            Tool.__init__(
                self, function, self.name, self.description, Signature(CallableInfo(function, owner)), self.options
            )

    # The tool binds if its first parameter accepts the class or the instance. mypy infers that only from `Callable`.
    @overload
    def __get__[Owner, **Q, T](
        self: Callable[Concatenate[Owner, Q], T], instance: None, owner: Owner
    ) -> Tool[Q, T]: ...
    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__[Owner, **Q, T](
        self: Callable[Concatenate[Owner, Q], T], instance: Owner, owner: object = None
    ) -> Tool[Q, T]: ...
    @overload
    def __get__[Owner, **Q, T](
        self: Callable[Concatenate[Owner, Q], T], instance: object, owner: Owner
    ) -> Tool[Q, T]: ...
    @overload
    def __get__(self, instance: object, owner: type | None = None) -> Self: ...
    def __get__(self: Any, instance: object, owner: Any = None) -> Any:
        """Bind a tool that is defined in a class body, like a method."""
        function: Any = self.function
        if isinstance(function, classmethod):
            function = function.__get__(instance, owner)
        elif instance is not None and self.needs_instance:
            function = types.MethodType(function, instance)
        else:
            return self
        bound = copy.copy(self)
        bound.function = bound.__wrapped__ = function
        bound.needs_instance = False
        return bound

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    def accepts_caller(self, *, from_code: bool) -> bool:
        """The API does not enforce `allowed_callers`. All versions of code execution are treated as equivalent."""
        return any((caller != "direct") == from_code for caller in self._allowed_callers)

    def _get_not_strict_reason(self) -> str | None:
        if self.options.get("strict") is False:
            return "it sets strict=False"
        if self.accepts_caller(from_code=True):
            return "it can be called from code execution"
        return self.input_schema.strict_unsupported_reason

    def _build_rule(self, option: str, rule: Any) -> ArgumentCallback:
        if not callable(rule):
            return lambda arguments, context: rule
        if CallableInfo(rule).is_async:
            raise SchemaError(f"its {option} function is async. Make it a plain function")
        return self.input_schema.build_callback(option, rule)

    def bind_handler(self, arguments: Json, context: Context) -> Callable[[], Any]:
        function: Callable[..., Any] = self.function
        positional, keywords = self._bind_arguments(arguments, context)
        return functools.partial(function, *positional, **keywords)


@overload
def tool[**P, T](
    function: Callable[P, T],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Tool[P, T]: ...
@overload
def tool[**P, T](
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, T]], Tool[P, T]]: ...
def tool(
    function: Any = None, /, *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> Any:
    """Create a tool from a function. The schema comes from its annotations, the descriptions from its docstring."""
    if function is None:
        return functools.partial(tool, name=name, description=description, **options)
    if isinstance(function, sdk.TOOL_TYPES):
        try:
            function = Tool(*sdk.convert_sdk_tool(function))
        except SchemaError as error:
            raise _make_definition_error(getattr(function, "name", type(function).__name__), error) from error.__cause__
    target = CallableInfo(function)
    inner = next((layer for layer in target.layers if isinstance(layer, Tool)), None)
    if name is None:
        name = inner.name if inner and target.name == CallableInfo(inner).name else target.name
    if description is None and inner and target.doc == CallableInfo(inner).doc:
        description = inner.description
    try:
        _check_handler(target)
        if inner and (inner is function or inner.input_schema.argument_names is None):
            input, default_description = inner.input_schema, inner.description
        else:
            input = Signature(target)
            default_description = input.description
        options = {**_inherit_options(inner, input, options), **options} if inner else options
        handler = inner.function if inner and inner is function else function
        new_tool = Tool(handler, name, default_description if description is None else description, input, options)
    except SchemaError as error:
        raise _make_definition_error(name, error) from error.__cause__
    if inner and inner is function:
        new_tool.needs_instance = inner.needs_instance
    metadata_names = ("__module__", "__name__", "__qualname__", "__doc__")
    vars(new_tool).update(
        {key: getattr(handler, key) for key in metadata_names if hasattr(handler, key)}, __doc__=target.doc or None
    )
    return new_tool


def _inherit_options(inner: Tool[..., Any], input: Input, explicit_options: ToolOptions) -> ToolOptions:
    """Return the options that a partial or wrapper of `inner` inherits. Losing `approval` would be unsafe."""
    options = inner.options.copy()
    if input.schema != inner.input_schema.schema:
        options.pop("input_examples", None)  # The API rejects examples that do not match the schema.
    hidden_names = (inner.input_schema.argument_names or set()) - (input.argument_names or set())
    for option in ("approval", "lock"):
        if hidden_names and callable(options.get(option)) and option not in explicit_options:
            raise SchemaError(
                f"it hides {min(hidden_names)!r} from the {option} function of {inner.name}. Pass {option}="
            )
    return options


def _check_handler(target: CallableInfo) -> None:
    if not (callable(target.layers[0]) or isinstance(target.layers[0], classmethod)):
        raise SchemaError("its handler is not callable. Pass a function; a name is a keyword argument")
    if target.is_generator:
        raise SchemaError("it is a generator. Return the result, and report progress with ctx.progress()")


def _check_options(handler: Callable[..., Any], options: ToolOptions) -> None:
    if unknown_names := options.keys() - ToolOptions.__annotations__.keys():
        raise SchemaError(
            f"{min(unknown_names)!r} is not an option. Choose from {', '.join(ToolOptions.__annotations__)}"
        )
    timeout = options.get("timeout")
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise SchemaError(f"its timeout must be a positive number of seconds or None, got {timeout!r}")
    for option in ("external", "ends_run"):
        if not isinstance(value := options.get(option, False), bool):
            raise SchemaError(f"{option} must be True or False, got {type(value).__name__}")
        if value and options.get("background"):
            raise SchemaError(
                f"{option}=True makes the run wait for the result, and background=True makes it continue. Remove one"
            )
    if handler is _raise_missing_handler and not options.get("external"):
        raise SchemaError(
            "its handler is None, which is not callable. Pass one, or external=True if the caller supplies the result"
        )


def _raise_missing_handler(arguments: Json) -> NoReturn:
    """The `function` of an external tool that was defined without a handler."""
    raise TypeError("This tool has external=True and no handler, so it cannot be called directly.")


def _make_definition_error(name: object, error: SchemaError) -> ToolDefinitionError:
    return ToolDefinitionError(f"Tool {name!r} cannot be defined: {error}.")
