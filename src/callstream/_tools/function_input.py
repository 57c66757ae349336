"""The input of a function that publishes its own JSON Schema and validates its own arguments, as SDK tools do."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any

from .._json import Json
from .._schema.normalization import SchemaError
from .callable_info import CallableInfo
from .inputs import ResolvedInput, SchemaInput
from .signature import Signature


class ResolvedArguments(dict[str, Any]):
    """Arguments after the function's defaults and validators. A second validation could change approved values."""


class FunctionSchemaInput(SchemaInput):
    """`validate` returns JSON for the function to validate. `resolve` returns `ResolvedArguments` where it can."""

    def __init__(self, schema: Any, function: Callable[..., Any]) -> None:
        super().__init__(schema)
        self._function = function

    @property
    def may_block(self) -> bool:
        return True

    @cached_property
    def _signature(self) -> Signature | None:
        try:
            return Signature(CallableInfo(self._function))
        except SchemaError:
            return None  # The SDK accepts annotations that `Signature` rejects. The schema's defaults still apply.

    def resolve(self, value: Json, generated_defaults: Json | None = None) -> ResolvedInput:
        untyped = super().resolve(value)
        if self._signature is None or not self._signature.schema["properties"]:
            return untyped
        typed = self._signature.resolve(untyped.arguments, generated_defaults)
        return dataclasses.replace(
            typed, arguments=ResolvedArguments(typed.arguments), normalized_input=untyped.normalized_input
        )
