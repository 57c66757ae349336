"""The mutable state that an agent shares with its runs and with its `with_options` copies."""

from contextlib import AbstractAsyncContextManager, nullcontext
from weakref import WeakKeyDictionary

from .._state.log import RunLog
from .capabilities import CapabilityStore
from .clients import hold_default_client
from .config import ModelConfig
from .containers import ContainerCache
from .message_cache import MessageCache
from .platforms import Client


class ModelResources:
    def __init__(self, client: Client | None) -> None:
        self._client = client
        self.capabilities = CapabilityStore()
        self.containers = ContainerCache()
        self._message_caches = WeakKeyDictionary[RunLog, MessageCache]()

    def get_message_cache(self, log: RunLog) -> MessageCache:
        """The cache lives as long as `log`, so a conversation's next prompt does not encode the history again."""
        return self._message_caches.setdefault(log, MessageCache())

    def hold_client(self) -> AbstractAsyncContextManager[Client]:
        """Yield the user's client, which is never closed, or else the running event loop's default client."""
        return hold_default_client() if self._client is None else nullcontext(self._client)

    def get_not_strict(self, config: ModelConfig) -> dict[str, str]:
        """Return the reason for each tool that a new run would send without `strict: true`."""
        target = config.targets[0]
        downgrade_count = self.capabilities.get_capabilities(target).strict_downgrade_count
        return dict(target.get_strict_plan(downgrade_count).not_strict)
