"""Call a tool's lock or approval function with the arguments that it declares."""

from collections.abc import Callable, Set
from typing import Any

from .._json import Json
from .._schema.normalization import SchemaError
from .callable_info import CallableInfo
from .context import Context

type ArgumentCallback = Callable[[Json, Context], Any]


def build_keyword_caller(option: str, function: Callable[..., Any], names: Set[str] | None) -> Callable[[Json], Any]:
    """One of `names` that a call omits is passed as None. If `names` is None, `function` may declare any parameter."""
    parameters = CallableInfo(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
    named_parameters = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    for p in named_parameters:
        if (names is not None and p.name not in names and p.default is p.empty) or p.kind is p.POSITIONAL_ONLY:
            raise SchemaError(
                f"its {option} function takes {p.name!r}, but is called with the tool's parameters by name. "
                f"Choose from {', '.join(sorted(names or ()))}, or take them all with **arguments"
            )
    declared_names = {p.name for p in named_parameters}
    fallbacks = {p.name: None for p in named_parameters if p.default is p.empty and p.name in (names or ())}
    return lambda arguments: function(
        **fallbacks | {key: value for key, value in arguments.items() if takes_all or key in declared_names}
    )
