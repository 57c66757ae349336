"""The containers of unfinished server calls."""

from collections import OrderedDict

from .._json import Json
from .._state.history import find_pending_server_call_id

_MAX_ENTRIES = 10_000  # A server call waits only for minutes, so the oldest entries are obsolete.


class ContainerCache:
    """A history does not hold container ids, but a new run that continues a pending server call must send one."""

    def __init__(self) -> None:
        self._container_ids: OrderedDict[str, str] = OrderedDict()  # By server call id.

    def record_container(self, container_id: str, content: list[Json]) -> None:
        for block in content:
            if block["type"] == "server_tool_use" and "id" in block:
                self._container_ids[block["id"]] = container_id
        while len(self._container_ids) > _MAX_ENTRIES:
            self._container_ids.popitem(last=False)

    def find_container_id(self, messages: list[Json]) -> str | None:
        if not self._container_ids:
            return None
        return self._container_ids.get(find_pending_server_call_id(messages) or "")
