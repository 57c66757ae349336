r"""Regular expressions with JavaScript's semantics, as JSON Schema specifies, and a bound on their matching time.

A pattern runs on the linear-time engine of `jsonschema_rs` if that can compile it. Lookaround and backreferences need
backtracking, and run on `regex`: it is the only engine that has a timeout and releases the GIL.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

lazy import jsonschema_rs
lazy import regex

from .._json import truncate_text
from .normalization import SchemaError

MAX_BACKTRACKING_SECONDS = 1.0
_MAX_GIL_SECONDS = 0.002
_EXEMPT_SECONDS_PER_MATCH = 20e-6  # Not charged to the budget, so that a large valid input cannot exhaust it.
_MAX_EXPANDED_LENGTH = 100_000

_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_ESCAPE_OR_CHARACTER = r"\\[upP]\{[^}]*\}|\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\k<\w+>|\\c[A-Za-z]|\\?."
_TOKEN = re.compile(rf"\[\^?(?:{_POSIX_CLASS}|\\.|[^\]\\])*+\]|\{{[\d,]+\}}|{_ESCAPE_OR_CHARACTER}", re.DOTALL)
_CLASS_TOKEN = re.compile(f"{_POSIX_CLASS}|{_ESCAPE_OR_CHARACTER}", re.DOTALL)
_INLINE_FLAGS = re.compile(r"\(\?([a-z]+)[:)]")
# Not JavaScript, but servers in other languages publish it: POSIX classes, and flags that change the syntax.
_FOREIGN_SYNTAX = re.compile(rf"{_POSIX_CLASS}|\(\?[a-z]*[msx]")
_CLASS_ESCAPES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "0-9A-Z_a-z",
    r"\W": r"\x00-/:-@\[-\^`{-\U0010ffff",
    r"\s": r"\t-\r\p{Z}\ufeff",
}
_TRANSLATIONS = {escape: f"[{ranges}]" for escape, ranges in _CLASS_ESCAPES.items()} | {
    r"\S": r"[^\t-\r\p{Z}\ufeff]",
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    "{": r"\{",
    "[]": "(?!)",
    "[^]": "(?s:.)",
}


class Pattern(NamedTuple):
    matches: Callable[[str], bool]
    backtracks: bool


class PatternTimeoutError(Exception):
    """The backtracking patterns of one validation exceeded their time budget."""


@dataclass(slots=True)
class _TimeBudget:
    remaining_seconds: float
    timed_out_pattern: str | None = None


_time_budget: ContextVar[_TimeBudget] = ContextVar("time_budget")


@contextmanager
def limit_backtracking(seconds: float = MAX_BACKTRACKING_SECONDS) -> Iterator[None]:
    """Share `seconds` of CPU time among all matches in the block.

    The error is raised on exit, because inside a validator it would be a mismatch, which `not` turns into success.
    """
    with _time_budget.set(budget := _TimeBudget(seconds)):
        try:
            yield
        finally:
            if budget.timed_out_pattern is not None:
                pattern = truncate_text(budget.timed_out_pattern, 200)
                raise PatternTimeoutError(f"matching a string against the pattern {pattern} timed out") from None


def escape_literals(pattern: str) -> str:
    r"""Rewrite two literals that Rust's parser reads differently: the dash in `[\w-.]`, and `\<` or `\>`."""
    return re.sub(r"(\\[wdsWDS])-|\\([<>])|(\\.)", lambda m: rf"{m[1]}\-" if m[1] else m[2] or m[3], pattern)


@functools.lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Pattern:
    source = escape_literals(pattern)
    if not _FOREIGN_SYNTAX.search(source):
        with suppress(ValueError):
            options = jsonschema_rs.RegexOptions()
            validator = jsonschema_rs.Draft202012Validator({"pattern": source}, pattern_options=options)
            return Pattern(validator.is_valid, backtracks=False)
    try:
        _check_expanded_length(source)
        compiled = regex.compile(_translate_pattern(source), regex.VERSION0)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise SchemaError(f"its schema is not valid at the pattern {truncate_text(pattern, 200)!r}: {error}") from None
    return Pattern(functools.partial(_search_with_timeout, compiled, pattern), backtracks=True)


def _check_expanded_length(pattern: str) -> None:
    """`regex` unrolls counted repetitions when it compiles, so nested counts would exhaust memory."""
    group_lengths, last_length = [0], 0
    for token in _TOKEN.findall(pattern):
        if token == "(":
            group_lengths.append(0)
        elif count := re.match(r"\{(\d+)", token):
            group_lengths[-1] += last_length * max(int(count[1]) - 1, 0)
        else:
            last_length = group_lengths.pop() if token == ")" and len(group_lengths) > 1 else 1
            group_lengths[-1] += last_length
    if sum(group_lengths) > _MAX_EXPANDED_LENGTH:
        raise ValueError(f"its repetitions expand to more than {_MAX_EXPANDED_LENGTH} characters")


def _search_with_timeout(compiled: regex.Pattern[str], pattern: str, text: str) -> bool:
    budget = _time_budget.get(None) or _TimeBudget(MAX_BACKTRACKING_SECONDS)
    start_time = time.thread_time()
    # Hold the GIL at first: reacquiring it after each of many short matches would cost a switch interval each.
    for timeout, releases_gil in ((_MAX_GIL_SECONDS, False), (budget.remaining_seconds, True)):
        if budget.remaining_seconds > 0:
            with suppress(TimeoutError):
                match = compiled.search(text, concurrent=releases_gil, timeout=timeout)
                budget.remaining_seconds -= max(0, time.thread_time() - start_time - _EXEMPT_SECONDS_PER_MATCH)
                return match is not None
    budget.remaining_seconds = 0
    budget.timed_out_pattern = budget.timed_out_pattern or pattern
    return False


def _translate_pattern(pattern: str) -> str:
    """Translate the tokens whose meaning differs between JavaScript and `regex`."""
    flags = "".join(_INLINE_FLAGS.findall(pattern))
    translations = _TRANSLATIONS | {"$": "$" if "m" in flags else r"\Z"}
    translations["."] = "." if "s" in flags else r"[^\n\r\u2028\u2029]"

    def translate_token(match: re.Match[str]) -> str:
        if (token := match[0]) in translations:
            return translations[token]
        if token.startswith("["):
            return _CLASS_TOKEN.sub(lambda item: _CLASS_ESCAPES.get(item[0]) or _translate_escape(item[0]), token)
        return _translate_escape(token)

    return _TOKEN.sub(translate_token, pattern)


def _translate_escape(token: str) -> str:
    if token.startswith(r"\u{"):
        return rf"\U{int(token[3:-1], 16):08x}"
    if token.startswith(r"\u") and len(token) == 12:  # A surrogate pair.
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith(r"\c") and len(token) == 3:
        return rf"\x{ord(token[2]) % 32:02x}"
    return token
