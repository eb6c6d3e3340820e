"""Keeping a job's secrets out of whatever is shown of it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, cast
from urllib.parse import quote, quote_plus

from mainline_jobs.secret import RULES, hides_place, looks_secret

MASK = "********"

_OUR_OPTIONS = ("unique_key", "concurrency_key")  # They only look secret.
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)")
_JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# A shorter value would match unrelated text, and more values would make each text slow to mask.
_SHORTEST, _MOST_VALUES = 3, 1000


def subject_ids(message: object) -> list[str]:
    """The job that a callback is about, then the one that that job was about, and so on."""
    return [subject["message_id"] for subject in _subjects(message)]


def _subjects(message: object) -> Iterator[dict[str, Any]]:
    """Dramatiq calls a callback with its subject's message, and then with what came of that job."""
    match message:
        case {"args": [{"message_id": str(id), "options": dict()} as subject, *_]} if _JOB_ID.fullmatch(id):
            yield cast(dict[str, Any], subject)
            yield from _subjects(subject)


class Mask:
    """For one job. It learns the secrets in its message and steps, and hides them in its other texts too.

    A callback's `steps` include those of its subjects. Unless all of those were read, there is no telling
    what their errors and results give away, so these are hidden whole.
    """

    def __init__(
        self,
        message: object,
        published: Mapping[str, Collection[str]],
        steps: Iterable[tuple[str, object]],
        subjects_read: bool,
    ) -> None:
        self._published = published
        self._values: set[str] = set()
        self._names = self._rules(message).union(*map(self._rules, _subjects(message)))
        self._feeds_a_secret = self._next_step_hides_result(message)
        by_name = self._by_name(self._without_outcomes(message, subjects_read), self._names)
        for name, value in steps:
            self._entries({name: value}, self._names)
        # Only now, since a retry keeps its traceback among the message's options.
        self.message = self._without_values(by_name)

    def result(self, value: object) -> Any:
        return MASK if self._feeds_a_secret else self._without_values(self._by_name(value, self._names))

    def step(self, name: str, value: object) -> Any:
        """A step's name counts as an argument's does."""
        return self._without_values(self._entries({name: value}, self._names)[name])

    def text(self, text: str) -> str:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text) if "://" in text else text
        # Only those that occur, since a long secret is slow to compile. A short one must be a whole word.
        patterns = [
            re.escape(way) if len(way) > 5 else rf"(?<![^\W_]){re.escape(way)}(?![^\W_])"
            for way in self._spellings
            if way in text
        ]
        return re.sub("|".join(patterns), MASK, text) if patterns else text

    @cached_property
    def _spellings(self) -> list[str]:
        """Each secret in the ways that an error would quote it, the longest first."""
        ways = {
            way
            for value in self._values
            for raw in [value.encode(errors="replace")]
            for way in (value, repr(value)[1:-1], ascii(value)[1:-1], quote(raw), quote_plus(raw))
        }
        return sorted(ways, key=len, reverse=True)

    def _rules(self, message: object) -> set[str]:
        match message:
            case {"actor_name": str(kind), "options": dict(options)}:
                carried = options.get(RULES)
                return {*self._published.get(kind, ()), *map(str, carried if type(carried) is list else ())}
        return set()

    def _next_step_hides_result(self, message: object) -> bool:
        match message:
            case {"options": {"pipe_target": {"args": list(args)} as step}}:
                return hides_place(self._rules(step), len(args))
        return False

    def _without_outcomes(self, message: Any, subjects_read: bool) -> Any:
        """A callback's message, without the errors and results of its subjects that must be hidden whole."""
        if (subject := next(_subjects(message), None)) is None:
            return message

        def shown(outcome: object) -> object:
            match outcome:
                case {"retries": int(), "max_retries": _, **rest} if not rest:
                    return outcome
                case {"type": str(name), "message": str(text), **rest} if not rest:
                    return {"type": name, "message": text if subjects_read else self._hide(text)}
            secret = not subjects_read or self._next_step_hides_result(subject)
            return self._hide(outcome) if secret else outcome

        copy, options = self._without_outcomes(subject, subjects_read), subject["options"]
        if "traceback" in options and not subjects_read:
            copy = copy | {"options": options | {"traceback": self._hide(options["traceback"])}}
        return message | {"args": [copy, *map(shown, message["args"][1:])]}

    def _by_name(self, value: Any, names: set[str]) -> Any:
        match value:
            # Also a pipeline's next step, a group's callback, or the copy that a callback is given.
            case {"args": list(args), "kwargs": dict(kwargs), "options": dict(options)}:
                rules = self._rules(value)
                names = names | rules
                ours = {name: options[name] for name in _OUR_OPTIONS if name in options}
                theirs = {name: part for name, part in options.items() if name not in (RULES, *ours)}
                return {
                    **cast(dict[str, object], value),
                    "args": [
                        self._hide(part) if hides_place(rules, place) else self._by_name(part, names)
                        for place, part in enumerate(args)
                    ],
                    "kwargs": self._entries(kwargs, names | set(kwargs) if "**" in rules else names),
                    "options": self._entries(theirs, names) | ours,
                }
            case dict():
                return self._entries(value, names)
            case list():
                return [self._by_name(part, names) for part in value]
        return value

    def _entries(self, entries: dict[str, object], names: set[str]) -> dict[str, object]:
        return {
            name: self._hide(part) if name in names or looks_secret(name) else self._by_name(part, names)
            for name, part in entries.items()
        }

    def _hide(self, value: object) -> str:
        if isinstance(value, dict | list):
            for part in value.values() if isinstance(value, dict) else value:
                self._hide(part)
        elif type(value) in (str, int) and len(str(value)) >= _SHORTEST and len(self._values) < _MOST_VALUES:
            self._values.add(str(value)[:20_000])  # No error is stored with more.
        return MASK

    def _without_values(self, value: object) -> Any:
        match value:
            case str():
                return self.text(value)
            case dict():
                return {name: self._without_values(part) for name, part in value.items()}
            case list():
                return [self._without_values(part) for part in value]
        return value


class NoMask(Mask):
    """For `show --reveal`."""

    def __init__(self, message: object) -> None:
        self.message = message

    def result(self, value: object) -> Any:
        return value

    def step(self, name: str, value: object) -> Any:
        return value

    def text(self, text: str) -> str:
        return text
