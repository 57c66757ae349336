"""An agent's `output` type."""

import re
from typing import Any

from .._errors import ToolDefinitionError
from .._json import parse_json
from .annotations import Scope, find_classes
from .inputs import InvalidInputError
from .typed import TypedInput

# A fence starts or ends its line. A JSON string has no raw newline, so this never matches inside one.
_OPENING_FENCE = re.compile(
    r"(?:^[ \t]*+|(?<!`)(?=`{3,}+json\r?\n))(`{3,}+|~{3,}+)[ \t]*+(?i:json[c5]?(?=[\s{\[\"]))?", re.MULTILINE
)


class OutputSchema(TypedInput):
    def __init__(self, output: Any) -> None:
        try:
            super().__init__(output, Scope(find_classes(output)))
        except Exception as error:
            raise ToolDefinitionError(f"output={output!r} cannot be read from JSON: {error}") from error

    def parse(self, text: str) -> Any:
        """Validate `text`, which is JSON or has exactly one code fence with JSON. Raises `InvalidInputError`."""
        if (fence := _OPENING_FENCE.search(text)) and (end := text.rfind(fence[1])) >= fence.end():
            text = text[fence.end() : end]  # With several fences this is not JSON, so none is chosen arbitrarily.
        try:
            value = parse_json(text)
        except ValueError as error:
            raise InvalidInputError([((), f"is not valid JSON: {error}")]) from None
        return self.validate(value)
