"""The mask of a job that is running, for the worker's own log lines and spans."""

import json
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

import dramatiq

from mainline_jobs import encoding
from mainline_jobs.masking.decoding import decoded
from mainline_jobs.masking.finder import MASK
from mainline_jobs.masking.mask import Mask

# A secret is seldom large, so larger steps' values stop being kept for the mask once they come to this much.
_SMALL, _MOST_KEPT = 2000, 5_000_000


class RunMask:
    """It reads nothing until there is a text to mask, which for most jobs is never."""

    def __init__(self, stored_message: str, rules: Collection[str]) -> None:
        self._stored = stored_message
        self._rules = rules
        self._unread: deque[tuple[str, str, str]] = deque()
        self._kept = 0
        self._lock = threading.RLock()  # A job's threads may fail together.

    def note_step(self, sort: str, name: str, stored: str | None) -> None:
        if stored is not None and (len(stored) <= _SMALL or self._kept < _MOST_KEPT):
            self._kept += len(stored)
            self._unread.append((sort, name, stored))

    def text(self, text: str, *, is_name: bool = False) -> str:
        with self._lock:
            try:
                mask = self._mask
                while self._unread:
                    sort, name, stored = self._unread.popleft()
                    with suppress(Exception):  # Nor can the job read such a value, so it cannot quote it.
                        mask.learn_step(sort, name, decoded(stored) if sort == "run" else json.loads(stored))
                return mask.name(text) if is_name else mask.text(text)
            except Exception:  # The app's decoder has failed, which must not change how the job ends.
                return MASK

    def for_storing(self, text: str) -> str:
        """Commands and pages mask a text as they show it, unless they cannot decode the job's secrets."""
        return self.text(text) if text and self._is_opaque else text

    @cached_property
    def _mask(self) -> Mask:
        message = decoded(self._stored)
        # The message has the name that it was sent under, which a rename does not change.
        sent_as = message.get("actor_name") if isinstance(message, dict) else None
        return Mask(message, {str(sent_as): self._rules}, (), subjects_read=False)

    @cached_property
    def _is_opaque(self) -> bool:
        if type(dramatiq.get_encoder()) is dramatiq.JSONEncoder:
            return False
        with suppress(Exception):
            return bool(json.loads(encoding.unwrap(self._stored)) != decoded(self._stored))
        return True
