"""The mask of a job that is running, for the worker's own log lines and spans."""

import json
import re
import threading
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from functools import cached_property

from mainline_jobs import encoding
from mainline_jobs.masking.decoding import decoded
from mainline_jobs.masking.finder import MASK
from mainline_jobs.masking.mask import Mask

# Steps' values are kept in memory in case they hold secrets. Small ones always are. A secret is seldom
# large, so the others are kept only until they add up to this many characters.
_SMALL, _MOST_KEPT = 2000, 5_000_000

# The commonest message: positional arguments only, with no dict, URL or escape. Unless its kind has rules,
# it holds no secret, and reading it would add a tenth to the cost of a failure.
_NOTHING_NAMED = re.compile(r'\{"queue_name"[^{/\\]*"kwargs":\{\},"options":\{\},"message_id"[^{/\\]*')


class RunMask:
    """Masks texts for one run. It decodes nothing until it is given a text, which most jobs never need."""

    def __init__(self, stored_message: str, rules: Collection[str]) -> None:
        self._stored = stored_message
        self._rules = rules
        self._unread: deque[tuple[str, str, str]] = deque()
        self._kept = 0
        self._mask: Mask | None = None
        self._lock = threading.RLock()  # A job's threads may fail together.

    def note_step(self, sort: str, name: str, stored: str | None) -> None:
        if stored is not None and (len(stored) <= _SMALL or self._kept < _MOST_KEPT):
            self._kept += len(stored)
            self._unread.append((sort, name, stored))

    def text(self, text: str, *, is_name: bool = False) -> str:
        with self._lock:
            try:
                mask = self._mask = self._mask or self._read_message()
                while self._unread:
                    sort, name, stored = self._unread.popleft()
                    with suppress(Exception):  # A job cannot quote a value that cannot be decoded.
                        mask.learn_step(sort, name, decoded(stored) if sort == "run" else json.loads(stored))
                return mask.name(text) if is_name else mask.text(text)
            except Exception:  # The app's decoder has failed, which must not change how the job ends.
                return MASK

    def for_storing(self, text: str) -> str:
        """The text to store. It is masked now only if commands and pages could not mask it as they read."""
        return self.text(text) if text and not encoding.is_default() and self._only_the_app_can_read else text

    def _read_message(self) -> Mask:
        if not self._rules and encoding.is_default() and _NOTHING_NAMED.fullmatch(self._stored):
            return Mask(None, {}, (), subjects_read=False)
        message = decoded(self._stored)
        # The message has the name that it was sent under, which a rename does not change.
        sent_as = message.get("actor_name") if isinstance(message, dict) else None
        return Mask(message, {str(sent_as): self._rules}, (), subjects_read=False)

    @cached_property
    def _only_the_app_can_read(self) -> bool:
        """Whether the app's encoder stores the message in a form that plain JSON does not give back."""
        with suppress(Exception):
            return bool(json.loads(encoding.unwrap(self._stored)) != decoded(self._stored))
        return True
