"""Extract the parameter descriptions from a Google, NumPy or Sphinx docstring, and keep all other text verbatim.

Docstring libraries are not used because they lose text. They parse a docstring into the sections that they know, so a
description rebuilt from the result lacks the rest, such as a warning that the model needs to read.
"""

import inspect
import re
from collections.abc import Set

_NAME = r"[\\*`]*+\w++`*+"
_HEADING = re.compile(r"((Keyword |Other )?(Args|Arguments|Parameters|Params)|Attributes):?")
_OTHER_HEADING = re.compile(r"\w+( \w+)?:")
_UNDERLINE = re.compile(r" *-{3,}")
_ENTRY = re.compile(rf"([-*] +)?(?P<names>{_NAME}(, *{_NAME})*+) *+(\(.*?\) *+)?(:(?!//)(?P<text>.*))?")
_FIELD = re.compile(
    rf"[:@](?P<role>param|parameter|arg|argument|key|keyword|type) ([^:]* )?(?P<names>{_NAME}) ?:(?P<text>.*)"
)


def parse_docstring(doc: str, parameters: Set[str]) -> tuple[str, dict[str, str]]:
    """Return the remaining text, and the description of each of `parameters` that has one."""
    parser = _DocstringParser(doc, parameters)
    description_lines = []
    while parser.lines:
        description_lines += parser.parse_block()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(description_lines)).strip(), parser.descriptions


class _DocstringParser:
    def __init__(self, doc: str, parameters: Set[str]) -> None:
        self.lines = [line.rstrip() for line in reversed(doc.splitlines())]  # A stack: the next line is last.
        self.descriptions: dict[str, str] = {}
        self._parameters = parameters

    def parse_block(self) -> list[str]:
        """Consume the next line and its continuation. Returns the lines that stay in the tool's description."""
        line = self.lines.pop()
        text = line.strip()
        if field := _FIELD.fullmatch(text):
            continuation = self._pop_continuation_lines(line)
            if field["role"] == "type":
                return [] if self._get_parameter_names(field) else [line, *continuation]
            return [] if self._add_description(field, [field["text"], *continuation]) else [line, *continuation]
        underlined = bool(self.lines and _UNDERLINE.fullmatch(self.lines[-1]))
        if _HEADING.fullmatch(text) and (underlined or text.endswith(":")):
            heading = [line, self.lines.pop()] if underlined else [line]
            description_count, remaining_lines = (
                len(self.descriptions),
                self._parse_section(_get_indent(line), underlined),
            )
            return (
                [*heading, *remaining_lines]
                if any(remaining_lines) or len(self.descriptions) == description_count
                else remaining_lines
            )
        # Text under "Returns:" or "Example:" never describes a parameter, even if it has the form of an entry.
        return [line, *self._pop_continuation_lines(line)] if _OTHER_HEADING.fullmatch(text) else [line]

    def _parse_section(self, depth: int, numpy: bool) -> list[str]:
        """Consume the entries under a heading at `depth`. Returns the lines that describe no parameter."""
        remaining_lines: list[str] = []
        while True:
            blank_lines = self._pop_blank_lines()
            if not self.lines or _FIELD.match(self.lines[-1].strip()):
                return remaining_lines + blank_lines
            line = self.lines[-1]
            entry, is_indented = _ENTRY.fullmatch(line.strip()), _get_indent(line) > depth
            underlined = len(self.lines) > 1 and _UNDERLINE.fullmatch(self.lines[-2])
            # NumPy's entries have their heading's indent. So do Google's, if the heading is the first line.
            is_entry = entry and (self._get_parameter_names(entry) or (numpy and not line.endswith(":")))
            if underlined or not (is_indented or is_entry):
                return remaining_lines + blank_lines
            continuation = self._pop_continuation_lines(self.lines.pop(), includes_unindented=is_indented)
            # In NumPy style the text after the colon is the type.
            if not (entry and self._add_description(entry, ["" if numpy else entry["text"] or "", *continuation])):
                remaining_lines += [*blank_lines, line, *continuation]

    def _pop_continuation_lines(self, line: str, *, includes_unindented: bool = False) -> list[str]:
        """Consume the lines that are indented further than `line`, and optionally prose directly under it."""
        depth, popped_lines = _get_indent(line), list[str]()
        while True:
            blank_lines = self._pop_blank_lines()
            indent = _get_indent(self.lines[-1]) if self.lines else -1
            is_wrapped_text = (
                includes_unindented and indent == depth and not blank_lines and self._is_prose(self.lines[-1].strip())
            )
            if not (indent > depth or is_wrapped_text):
                self.lines += blank_lines
                return popped_lines
            popped_lines += [*blank_lines, self.lines.pop()]

    def _pop_blank_lines(self) -> list[str]:
        popped_lines = []
        while self.lines and not self.lines[-1]:
            popped_lines.append(self.lines.pop())
        return popped_lines

    def _is_prose(self, text: str) -> bool:
        entry = _ENTRY.fullmatch(text)
        return not (entry and entry["text"] is not None) and text.split()[0] not in self._parameters

    def _get_parameter_names(self, entry: re.Match[str]) -> list[str]:
        """Return the entry's names, or an empty list unless all of them are parameters."""
        names = re.findall(r"\w+", entry["names"])
        return names if self._parameters >= set(names) else []

    def _add_description(self, entry: re.Match[str], lines: list[str]) -> bool:
        """Returns False for an entry that is empty or would replace another, so that its text is not lost."""
        names, description = self._get_parameter_names(entry), inspect.cleandoc("\n".join(lines))
        if not (names and description and self.descriptions.keys().isdisjoint(names)):
            return False
        self.descriptions |= dict.fromkeys(names, description)
        return True


def _get_indent(line: str) -> int:
    return len(line) - len(line.lstrip())
