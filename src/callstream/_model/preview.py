"""The state of streaming JSON after any of its fragments. Nothing is parsed until a preview is read."""

from copy import copy
from itertools import islice
from typing import Any, Protocol

from ..events import Change
from .partial_json import Checkpoint, Path, RawChange, parse_fragments

_NO_JOIN = (None, 0, "")


class PartialValidator(Protocol):
    def validate_part(self, key: str, value: Any, *, is_item: bool) -> Any:
        """Return one property, or one item of it, as its declared type, or None if it is invalid."""


class Preview:
    """One call's input or one typed answer. Each method describes the state just after `fragment_index`."""

    def __init__(self, fragments: list[str], validator: PartialValidator | None, requires_object: bool) -> None:
        """The caller keeps appending to `fragments`."""
        self._fragments = fragments
        self._validator = validator
        self._requires_object = requires_object
        self._root: list[Any] = []  # Holds the root value once it has closed.
        self._changes: list[RawChange] = []
        self._checkpoints: list[Checkpoint] = []
        self._parser = parse_fragments(fragments, self._root, self._changes, requires_object=requires_object)
        self._joined: tuple[list[str] | None, int, str] = _NO_JOIN  # The pieces, count and result of a join.
        self._validated_values: dict[str, Any] = {}
        self._validated_items: dict[str, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A generator cannot be copied or pickled, so a copy parses the fragments again."""
        return Preview, (self._fragments, self._validator, self._requires_object)

    def build_snapshot(self, fragment_index: int) -> Any:
        """Only the open containers are copied; finished values are shared."""
        frame, length, path, pieces, piece_count, _ = self._get_checkpoint(fragment_index)
        value: Any = None
        if pieces is not None:
            # Snapshots that are read in order extend the previous join instead of repeating it.
            joined_pieces, joined_count, value = self._joined
            self._joined = _NO_JOIN  # Unless a snapshot still refers to the string, CPython now extends it in place.
            if joined_pieces is not pieces or joined_count > piece_count:
                joined_count, value = 0, ""
            is_next_piece = piece_count == joined_count + 1
            value += pieces[joined_count] if is_next_piece else "".join(pieces[joined_count:piece_count])
            self._joined = pieces, piece_count, value
        elif frame is None:
            return copy(self._root[0]) if length else {} if self._requires_object else None
        while frame is not None:
            container, child = frame[0], value
            if type(container) is list:
                # Appending to a copy would reallocate it.
                items = container if len(container) == length else container[:length]
                value = items + ([] if child is None else [child])
            else:
                value = container.copy() if len(container) == length else dict(islice(container.items(), length))
                if child is not None:
                    value[path[-1]] = child
            _, path, frame, length = frame
        return value

    def get_changes(self, fragment_index: int) -> list[Change]:
        end = self._get_checkpoint(fragment_index)[-1]
        start = self._checkpoints[fragment_index - 1][-1] if fragment_index else 0
        return [
            Change(kind, path, value() if kind == "open" else value)
            for kind, path, value in self._changes[start:end]
            if path or kind != "open" or not self._requires_object  # A call's changes apply to an existing `{}`.
        ]

    def is_finished(self, fragment_index: int, path: Path) -> bool:
        return self._find_value(fragment_index, path)[1] is None

    def validate_value(self, fragment_index: int, key: str) -> Any:
        value, open_length = self._find_value(fragment_index, (key,))
        if open_length is not None or self._validator is None:
            return None
        if key not in self._validated_values:
            self._validated_values[key] = self._validator.validate_part(key, value, is_item=False)
        return self._validated_values[key]

    def validate_items(self, fragment_index: int, key: str, start: int) -> list[Any]:
        value, open_length = self._find_value(fragment_index, (key,))
        if type(value) is not list or self._validator is None:
            return []
        item_count = len(value) if open_length is None else open_length
        items = self._validated_items.setdefault(key, [])
        while len(items) < item_count:
            items.append(self._validator.validate_part(key, value[len(items)], is_item=True))
        return items[start:item_count]

    def _find_value(self, fragment_index: int, path: Path) -> tuple[Any, int | None]:
        """Return the value at `path`, and None if it is finished, or else its number of finished children."""
        frame, length, *_ = self._get_checkpoint(fragment_index)
        # Walk outwards to the innermost open container that `path` passes through.
        while frame is not None and path[: len(frame[1])] != frame[1]:
            _, _, frame, length = frame
        value: Any = self._root if frame is None else frame[0]
        remaining_path = (0, *path) if frame is None else path[len(frame[1]) :]
        if not remaining_path:
            return value, length
        finished_keys = range(length) if type(value) is list else value
        if remaining_path[0] not in (finished_keys if len(finished_keys) == length else islice(finished_keys, length)):
            return None, 0
        for key in remaining_path:
            if key not in (value if type(value) is dict else range(len(value)) if type(value) is list else ()):
                return None, 0
            value = value[key]
        return value, None

    def _get_checkpoint(self, fragment_index: int) -> Checkpoint:
        checkpoints = self._checkpoints
        while len(checkpoints) <= fragment_index:
            checkpoints.append(next(self._parser))
        return checkpoints[fragment_index]
