"""A tool's input or an agent's output: the schemas to send, and the validation of what the model returns."""

import inspect
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._errors import ToolError
from .._json import Json, copy_json, truncate_text
from .._schema.coercion import DUPLICATE_KEY_MESSAGE, CoercionResult, SchemaCoercer, SchemaContext
from .._schema.defaults import fill_defaults
from .._schema.dialects import convert_to_draft_2020
from .._schema.normalization import SchemaError, flatten_root, rename_invalid_keys
from .._schema.patterns import PatternTimeoutError, limit_backtracking
from .._schema.strict import StrictUnsupportedError, convert_to_strict
from .._schema.validator import Problem, SchemaValidator
from .callable_info import CallableInfo, SignatureError
from .callbacks import ArgumentCallback, build_keyword_caller
from .context import Context
from .snapshots import summarize_arguments

type Binder = Callable[[Json, Context], tuple[list[Any], Json]]

_MAX_REPORTED_PROBLEMS = 10
_MAX_PREVIEW_BACKTRACKING_SECONDS = 0.02  # Previews are validated on the event loop.


class InvalidInputError(ToolError):
    def __init__(self, problems: Sequence[Problem]) -> None:
        lines = []
        for path, message in problems[:_MAX_REPORTED_PROBLEMS]:
            location = ".".join(truncate_text(str(part), 64) for part in path) or "(top level)"
            lines.append(f"- {location}: {truncate_text(message, 300)}")
        if len(problems) > _MAX_REPORTED_PROBLEMS:
            lines.append(f"- and {len(problems) - _MAX_REPORTED_PROBLEMS} more")
        super().__init__("\n".join(lines))


@dataclass(frozen=True, slots=True)
class ResolvedInput:
    """Validated input, with what an approval needs to cover its exact values."""

    arguments: Json
    """The arguments for the handler. The other fields are JSON, and can be stored."""
    normalized_input: Json
    """The model's input after coercion, with renamed keys restored."""
    display_arguments: Json
    """Every value that the handler receives, after defaults and validators. Secrets are masked."""
    digests: dict[str, str]
    """A hash of each unmasked value, by parameter name. It is stable across processes."""
    generated_defaults: Json | None
    """The values that default factories produced. Pass it to `Input.resolve` to reuse them."""


class Input:
    """The base class accepts any object, which suits tools whose schema only the API knows. Thread-safe."""

    definition: Json | None = None
    """The complete definition of a tool that Anthropic defines."""
    argument_names: Set[str] | None = None
    """None if the handler takes the input as one dict."""
    needs_instance = False

    def __init__(
        self, schema: Json, original_keys: dict[str, str], enum_members: dict[int, list[Any]] | None = None
    ) -> None:
        self.schema = schema
        self._original_keys = original_keys
        self._enum_members = enum_members
        self.strict_schema: Json | None = None
        self.strict_unsupported_reason: str | None = None
        """The reason why `strict_schema` is None."""
        try:
            self.strict_schema = self._build_strict_schema()
        except StrictUnsupportedError as error:
            self.strict_unsupported_reason = str(error)

    @property
    def may_block(self) -> bool:
        """Whether validation can run user code or a backtracking pattern, and so belongs in a worker thread."""
        return False

    def validate(self, value: Any) -> Any:
        """Return the handler's arguments, which share no container with `value`. Raises `InvalidInputError`."""
        return copy_json(value)

    def resolve(self, value: Json, generated_defaults: Json | None = None) -> ResolvedInput:
        """Validate a call that will pause. Slower than `validate`, and raises the same errors."""
        arguments = self.validate(value)
        # The handler or its server applies the schema's defaults, so the approval must cover them too.
        completed = fill_defaults(self.schema, arguments, self._original_keys)
        return ResolvedInput(arguments, copy_json(arguments), *summarize_arguments(completed), None)

    def validate_part(self, key: str, value: Any, *, is_item: bool) -> Any:
        """Validate one argument, or one item of a list argument, for a preview. Returns None if it is invalid."""
        try:
            with limit_backtracking(_MAX_PREVIEW_BACKTRACKING_SECONDS):
                result = self._coercer.get_property_coercer(key, is_item=is_item).coerce_value(value)
                return None if result.problems else self._convert_part(key, result, is_item)
        except Exception:  # A user's validator can raise anything. Validation of the complete call reports it.
            return None

    def build_callback(self, option: str, function: Callable[..., Any]) -> ArgumentCallback:
        """Adapt the lock or approval `function`, which takes the schema's properties by name."""
        properties = {
            self._original_keys.get(key, key): node for key, node in self.schema.get("properties", {}).items()
        }
        defaults = {
            key: node["default"] for key, node in properties.items() if type(node) is dict and "default" in node
        }
        call = build_keyword_caller(option, function, properties.keys() or None)
        return lambda arguments, context: call(defaults | arguments)

    def build_binder(self, handler: CallableInfo) -> Binder:
        """Return a function that builds the handler's positional and keyword arguments."""
        try:
            parameters = handler.parameters
        except SignatureError:
            return lambda arguments, context: ([arguments], {})
        takes_context = bool(parameters) and parameters[0].name in handler.context_names
        try:
            inspect.Signature(parameters).bind(*[None] * (1 + takes_context))
        except TypeError as error:
            raise SchemaError(f"its handler must take the input, after an optional Context ({error})") from None
        return lambda arguments, context: ([context, arguments] if takes_context else [arguments], {})

    @cached_property
    def _coercer(self) -> SchemaCoercer:
        return SchemaCoercer(self.schema, SchemaContext(self.schema, self._original_keys, self._enum_members))

    def _build_strict_schema(self) -> Json:
        return convert_to_strict(self.schema)

    def _convert_part(self, key: str, result: CoercionResult, is_item: bool) -> Any:
        return copy_json(result.value)

    def _run_with_time_limit[T](self, validate: Callable[[], T]) -> T:
        if not self.may_block:  # There is no backtracking pattern.
            return validate()
        try:
            with limit_backtracking():
                return validate()
        except PatternTimeoutError as error:
            raise InvalidInputError([((), str(error))]) from None

    def _build_error(self, problems: Sequence[Problem]) -> InvalidInputError:
        """Report each renamed key under the name that the model knows."""
        sent_keys: dict[Any, str] = {original: sent for sent, original in self._original_keys.items()}
        for original, sent in sent_keys.items():
            for quote in "'\"":
                problems = [(path, text.replace(quote + original + quote, repr(sent))) for path, text in problems]
        return InvalidInputError([(tuple(sent_keys.get(part, part) for part in path), text) for path, text in problems])


class SchemaInput(Input):
    """Input that a JSON Schema declares."""

    def __init__(self, schema: Any) -> None:
        schema = convert_to_draft_2020(schema)
        self._validator = SchemaValidator(schema)
        flatten_root(schema)
        super().__init__(schema, rename_invalid_keys(schema))

    @property
    def may_block(self) -> bool:
        return self._validator.has_backtracking_pattern

    def validate(self, value: Any) -> Any:
        return copy_json(self._run_with_time_limit(lambda: self._coerce_and_validate(value)))

    def _coerce_and_validate(self, value: Any) -> Any:
        if not self._original_keys and self._validator.is_valid(value):
            return value
        # The coercer sees the flattened schema, so only the validator decides. The coercer's messages are more precise.
        value, problems, _ = self._coercer.coerce_value(value)
        if problem := self._validator.find_problem(value):
            sent_paths = [tuple(self._original_keys.get(str(part), part) for part in path) for path, _ in problems]
            is_reported = any(path[: len(problem[0])] == problem[0] for path in sent_paths)
            raise self._build_error(problems if is_reported else [problem, *problems])
        if duplicates := [(path, message) for path, message in problems if message == DUPLICATE_KEY_MESSAGE]:
            raise self._build_error(duplicates)
        return value
