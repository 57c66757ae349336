"""Change a request that the API has rejected for its size or its media, or name the prompt as the cause."""

import math
from collections.abc import Callable

from .._json import Json, truncate_text
from . import reduction
from .context import ContextWindow
from .history import find_last_turn
from .records import Rejection
from .texts import Texts

_MAX_EXACT_MEDIA_RECOVERIES = 4
_MANY_IMAGES_PIXELS, _MANY_IMAGES_COUNT, _MAX_IMAGE_COUNT = 2_000, 20, 100


class RejectionRecovery:
    def __init__(self, context: ContextWindow, texts: Texts) -> None:
        self._context = context
        self._view = context.view
        self._texts = texts
        self._original_messages: list[Json] | None = None
        self._media_rejection_count = 0
        self._rejected_identities: set[int] = set()

    def recover_request(
        self, rejection: Rejection, *, was_summary: bool, can_summarize: Callable[[], bool]
    ) -> str | None:
        """Change the next request. Returns None if it did, and otherwise an explanation for the error message."""
        messages, causes = self._view.get_messages(), self._context.current_request
        if self._original_messages is None:
            self._original_messages, self._media_rejection_count = messages, 0
        if rejection.kind == "media":
            is_changed, causes = self._recover_from_media(rejection, messages)
        elif rejection.kind == "size":
            is_changed = self._recover_from_size(messages)
        else:
            is_changed = self._context.recover_from_overflow(rejection, was_summary, can_summarize)
        return None if is_changed else self.abandon_recovery(causes)

    def abandon_recovery(self, causes: list[Json]) -> str:
        """Leaving content out did not help, so restore it for the conversation's next prompt."""
        if self._original_messages is not None:
            self._view.replace_messages(self._original_messages)
        self._original_messages, self._rejected_identities = None, set(map(reduction.get_content_identity, causes))
        names = ", ".join(
            f"prompt[{index}] ({block['type']})"
            for index, block in enumerate(self._context.current_request)
            if reduction.get_content_identity(block) in self._rejected_identities
        )
        return f"Only the current prompt could still be left out: {truncate_text(names, 500)}." if names else ""

    def record_message(self, message: Json) -> None:
        self._original_messages = None  # Restoring them would lose this message.
        if message["role"] == "assistant":
            self._rejected_identities.clear()

    def omit_rejected_blocks(self) -> None:
        """Once a new prompt arrives, the blocks for which the previous one failed can be left out."""
        identities, self._rejected_identities = self._rejected_identities, set()
        if identities:
            messages = self._view.get_messages()
            parts = [p for p in reduction.find_parts(messages) if reduction.get_content_identity(p.block) in identities]
            marker, min_tokens = self._texts.render("text_omitted"), reduction.get_min_tokens(parts)
            messages, _ = reduction.shorten_largest(messages, parts, math.inf, marker, min_tokens)
            media, marker = [part for part in parts if part.is_media], self._texts.render("media_rejected")
            self._view.replace_messages(reduction.omit_parts(messages, media, marker), keep_report=False)

    def _recover_from_size(self, messages: list[Json]) -> bool:
        """Halve the bytes of the media or of the text, whichever has more."""
        media = reduction.order_media(reduction.find_parts(messages, self._context.get_protected_identities()))
        sizes = [len(part.block.get("source", {}).get("data") or "") + 1 for part in media]
        text_tokens = sum(part.token_count for part in reduction.find_parts(messages) if not part.is_media)
        if sum(sizes) > text_tokens * reduction.BYTES_PER_TOKEN:
            oldest = reduction.select_oldest(media, sizes, sum(sizes) / 2)
            return self._view.update_messages(
                reduction.omit_parts(messages, oldest, self._texts.render("media_omitted"))
            )
        return self._view.update_messages(
            reduction.reduce_messages(
                self._texts, messages, self._view.estimate_tokens() / 2, self._context.get_protected_identities()
            )
        )

    def _recover_from_media(self, rejection: Rejection, messages: list[Json]) -> tuple[bool, list[Json]]:
        media = [part for part in reduction.find_parts(messages) if part.is_media]
        protected = self._context.get_protected_identities()
        supplied = [part for part in media if reduction.get_content_identity(part.block) in protected]
        removable = reduction.order_media(part for part in media if part not in supplied)
        paths = {tuple(step for step in path if isinstance(step, int)) for path in rejection.paths}
        named = [part for part in media if part.path in paths or part.path[:2] in paths]
        max_count = _MANY_IMAGES_COUNT if rejection.max_image_pixels == _MANY_IMAGES_PIXELS else _MAX_IMAGE_COUNT
        if len(media) > max_count and (not named or max_count == _MANY_IMAGES_COUNT):
            # Remove more than is needed, or each further image would cost another rejection and the cache.
            oldest = removable[: len(media) - max_count // 2]
            return self._view.update_messages(
                reduction.omit_parts(messages, oldest, self._texts.render("media_omitted"))
            ), [p.block for p in supplied]
        if causes := [part.block for part in named if part in supplied]:
            return False, causes
        self._media_rejection_count += 1
        if named and self._media_rejection_count > _MAX_EXACT_MEDIA_RECOVERIES:
            # The API names only the first invalid block, and the number of recoveries is limited.
            named = [part for part in removable if part.path >= named[0].path]
        # Without paths, suspect the last turn first: the API has accepted the earlier ones.
        suspects = named or [part for part in removable if part.path[0] >= find_last_turn(messages)] or removable
        return self._view.update_messages(
            reduction.omit_parts(messages, suspects, self._texts.render("media_rejected"))
        ), [p.block for p in supplied]
