"""An incremental JSON parser for previews. Its output is displayed, never executed.

Each character is scanned once. Containers only grow, and a child joins its parent only when it closes, so the state
after any fragment is a few lengths (a `Checkpoint`) from which that snapshot can be rebuilt at any later time.
"""

import math
import re
from collections.abc import Iterable, Iterator
from json.decoder import scanstring  # type: ignore[attr-defined]
from typing import Any

from jiter import from_json

from .._json import MAX_DEPTH

# Plain tuples: one is built for every container and fragment, and a NamedTuple takes several times as long.
type Path = tuple[str | int, ...]
type Frame = tuple[Any, Path, Frame | None, int]
"""An open container, its path, its parent's frame, and the parent's length when it opened."""
type Checkpoint = tuple[Frame | None, int, Path, list[str] | None, int, int]
"""The innermost frame and its length; the open string's path, pieces and piece count; and the change count."""
type RawChange = tuple[Any, Path, Any]
"""As `Change`, but `open` has the type as its value, since the container itself keeps growing."""

_UNESCAPED = r'[^"\\\x00-\x1f]*+'
_HEX = "[0-9a-fA-F]"
_ESCAPE = rf'\\(?:["\\/bfnrt]|u(?![dD][89a-fA-F]){_HEX}{{4}}|u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})'
_match_string = re.compile(rf'({_UNESCAPED}(?:{_ESCAPE}{_UNESCAPED})*+)("?)').match
_match_scalar = re.compile(r"[-+.\w]+").match
_MAX_ESCAPE_LENGTH = 12  # A surrogate pair.
_MAX_NUMBER_LENGTH = 4300  # Python's limit for parsing an integer.
_LITERALS = {"true": True, "false": False, "null": None}

# The parser's state: what may come next. The code relies on this order.
_ROOT_OBJECT, _VALUE, _VALUE_OR_END, _COMMA_OR_END, _KEY_OR_END, _KEY, _COLON, _IN_KEY, _IN_STRING, _STOPPED = range(10)


def parse_fragments(
    fragments: Iterable[str], root: list[Any], changes: list[RawChange], *, requires_object: bool
) -> Iterator[Checkpoint]:
    """Yield a checkpoint after each fragment, appending to `changes`, and to `root` once the root value closes.

    After invalid JSON the checkpoints stop changing. This is one generator so that the state stays in local variables.
    """
    frame: Frame | None = None
    container: Any = root
    pieces: list[str] | None = None  # Of the open string value.
    path: Path = ()  # Of the value being read.
    key = pending = ""  # `pending` is an incomplete number, literal or escape.
    key_pieces: list[str] = []
    state = _ROOT_OBJECT if requires_object else _VALUE
    for text in fragments:
        if pending:
            text, pending = pending + text, ""
        offset, end = 0, len(text)
        # The C scanner is several times faster than the regular expression, but accepts lone surrogates and raises
        # on an incomplete escape.
        quoted_text = "" if "\\" in text and ("\\u" in text or text[-1] == "\\") else text + '"'
        try:
            while offset < end and state != _STOPPED:
                if state >= _IN_KEY:
                    if quoted_text:
                        piece, offset = scanstring(quoted_text, offset)
                    else:
                        piece, offset, pending = _scan_string(text, offset)
                    if pieces is None:
                        key_pieces.append(piece)
                    elif piece:
                        pieces.append(piece)
                        changes.append(("append", path, piece))
                    if offset > end:
                        break
                    if pieces is None:
                        key, key_pieces, state = "".join(key_pieces), [], _COLON
                        if key in container:
                            raise ValueError("a duplicate key would change a finished value")
                        continue
                    value: Any = "".join(pieces)
                    pieces = None
                else:
                    character = text[offset]
                    offset += 1
                    if character in " \n\r\t":
                        continue
                    if state <= _VALUE_OR_END and character != "]":
                        if state == _ROOT_OBJECT and character != "{":
                            raise ValueError("the root is not an object")
                        if frame is not None:
                            path = (*frame[1], key if type(container) is dict else len(container))
                        if character in '"{[':
                            if len(path) > MAX_DEPTH:
                                raise ValueError("the nesting exceeds MAX_DEPTH")
                            if character == '"':
                                pieces, state = [], _IN_STRING
                                changes.append(("open", path, str))
                            else:
                                child: Any = {} if character == "{" else []
                                frame, container = (child, path, frame, len(container)), child
                                state = _KEY_OR_END if character == "{" else _VALUE_OR_END
                                changes.append(("open", path, type(child)))
                            continue
                        value, offset, pending = _scan_scalar(text, offset - 1)
                        if pending:
                            break
                    elif character == '"' and _KEY_OR_END <= state <= _KEY:
                        state = _IN_KEY
                        continue
                    elif character == ":" and state == _COLON:
                        state = _VALUE
                        continue
                    elif character == "," and state == _COMMA_OR_END:
                        state = _KEY if type(container) is dict else _VALUE
                        continue
                    elif frame and _VALUE_OR_END <= state <= _KEY_OR_END and character == "]}"[type(container) is dict]:
                        value, path, frame, _ = frame
                        container = root if frame is None else frame[0]
                    else:
                        raise ValueError("unexpected character")
                # The value at `path` is complete.
                if type(container) is dict:
                    container[path[-1]] = value
                else:
                    container.append(value)
                changes.append(("finish", path, value))
                state = _STOPPED if frame is None else _COMMA_OR_END
        except ValueError:
            state = _STOPPED
        yield frame, len(container), path, pieces, len(pieces) if pieces else 0, len(changes)


def _scan_string(text: str, offset: int) -> tuple[str, int, str]:
    """Return the decoded text, the offset after the closing quote (past the end if none), and any incomplete escape."""
    match = _match_string(text, offset)
    assert match is not None
    piece = scanstring(match[1] + '"', 0)[0]
    if match[2]:
        return piece, match.end(), ""
    pending = text[match.end() :]
    if pending and (pending[0] != "\\" or len(pending) >= _MAX_ESCAPE_LENGTH):
        raise ValueError("invalid character or escape in a string")
    return piece, len(text) + 1, pending


def _scan_scalar(text: str, offset: int) -> tuple[Any, int, str]:
    """Return the number or literal, the offset after it, and its text if the next fragment may continue it."""
    match = _match_scalar(text, offset)
    if match is None or len(token := match[0]) > _MAX_NUMBER_LENGTH:
        raise ValueError("expected a value")
    offset += len(token)
    if token in _LITERALS:
        return _LITERALS[token], offset, ""
    if offset == len(text):  # 12 may become 1200.
        return None, offset, token
    number = from_json(token.encode(), allow_inf_nan=False)
    if type(number) is float and not math.isfinite(number):
        raise ValueError("a number is out of range")
    return number, offset, ""
