"""Which of a job's values are secret, and the job's message, results and texts without them."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, cast

from mainline_jobs.masking.finder import MASK, SHORTEST, Finder, Parts
from mainline_jobs.secret import RULES, has_plain_key_at, hides_place, is_plain_key, looks_secret

_OUR_OPTIONS = ("unique_key", "concurrency_key", "idempotency_key")  # Not secret, despite "key".
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)([^\s/]{1,500})(?=@)")
_JOB_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# The lines of a traceback other than the errors' own texts.
_FRAME = re.compile(r"^(?:Traceback \(|During handling of|The above exception|  File |    ).*", re.MULTILINE)
# More secrets than this would make each text slow to mask. The rest are found only where quoted whole.
_MOST_VALUES = 1000


def subject_ids(message: object) -> list[str]:
    """The ids of a callback's subjects: the job that it is about, the job that one was about, and so on."""
    return [subject["message_id"] for subject in _subjects(message)]


def _subjects(message: object) -> Iterator[dict[str, Any]]:
    """Dramatiq calls a callback with its subject's message, and then with what came of that job."""
    match message:
        case {"args": [{"message_id": str(id), "options": dict()} as subject, *_]} if _JOB_ID.fullmatch(id):
            yield cast(dict[str, Any], subject)
            yield from _subjects(subject)


def _leaves(value: object) -> Iterator[str]:
    """The texts and whole numbers in a value, at any depth."""
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    elif isinstance(value, str) or type(value) is int:
        yield str(value)


class Mask:
    """For one job. It learns the secrets in its message and steps, and hides them in its other texts too.

    A declared secret or a credential is hidden even in an ordinary argument. A value that only may be secret,
    such as a plain key's, is not if an ordinary argument shows it.

    A callback's `steps` include those of its subjects. Unless all of those were read, there is no telling
    what their errors and results give away, so these are hidden whole.
    """

    def __init__(
        self,
        message: object,
        published: Mapping[str, Collection[str]],
        steps: Iterable[tuple[str, str, object]],
        subjects_read: bool,
    ) -> None:
        self._published = published
        self._values: set[str] = set()
        self._certain: set[str] = set()  # The values that no ordinary argument may show.
        self._finder: Finder | None = None
        self._names = self._rules(message).union(*map(self._rules, _subjects(message)))
        self._feeds_a_secret = self._next_step_hides_result(message)
        self._message = self._by_name(self._without_outcomes(message, subjects_read), self._names)
        for step in steps:
            self.learn_step(*step)

    def learn_step(self, sort: str, name: str, value: object) -> None:
        """Note a step's value. It is secret if the name of the step or of its signal says so."""
        match value:
            case [str(signal), payload] if sort == "wait_for_any":
                self._entries({name: payload, signal: payload}, self._names)
            case _:
                self._entries({name: value}, self._names)

    @cached_property
    def message(self) -> Any:
        match self._message:
            case {"args": list(), "kwargs": dict(), "options": dict()}:
                # A callback's arguments quote an error, and a retry keeps its traceback among the options.
                in_arguments = partial(self._found_in, parts="all" if subject_ids(self._message) else "none")
                hides: dict[str, Callable[[str], str]] = {
                    "args": in_arguments,
                    "kwargs": in_arguments,
                    "options": self.text,
                }
                return self._message | {
                    field: self._without_values(self._message[field], hide) for field, hide in hides.items()
                }
        return self._without_values(self._message, self.text)

    def result(self, value: object) -> Any:
        if self._feeds_a_secret:
            return MASK
        return self._without_values(self._by_name(value, self._names), self.text)

    def step(self, name: str, value: object) -> Any:
        return self._without_values(self._entries({name: value}, self._names)[name], self.text)

    def text(self, text: str) -> str:
        """Mask a text that may quote a secret in any way, such as an error."""
        return self._found_in(text, "all")

    def name(self, name: str) -> str:
        """Mask a name or a key. So that it stays useful, a plain word that a secret also has is left in."""
        return self._found_in(name, "all but words")

    def _found_in(self, text: str, parts: Parts) -> str:
        if self._values:
            if self._finder is None:
                ordinary = self._ordinary_values()
                self._finder = Finder(self._values - (ordinary - self._certain), ordinary)
            if parts != "none" and len(self._values) >= _MOST_VALUES:
                text = Finder([one for one in self._certain if one in text]).hide(text, "none")
            text = self._finder.hide(text, parts)
        return _URL_PASSWORD.sub(rf"\1{MASK}", text) if "://" in text else text

    def _ordinary_values(self) -> set[str]:
        """The arguments that are not secret. A callback's own may quote an error, so its subject's count."""
        match [self._message, *_subjects(self._message)][-1]:
            case {"args": list(args), "kwargs": dict(kwargs)}:
                return set(_leaves([args, kwargs]))
        return set()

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

        hide = partial(self._hide, certain=False)

        def shown(outcome: object) -> object:
            match outcome:
                case {"retries": int(), "max_retries": _, **rest} if not rest:
                    return outcome
                case {"type": str(name), "message": str(text), **rest} if not rest:
                    return {"type": name, "message": text if subjects_read else hide(text)}
            secret = not subjects_read or self._next_step_hides_result(subject)
            return hide(outcome) if secret else outcome

        copy, options = self._without_outcomes(subject, subjects_read), subject["options"]
        if "traceback" in options and not subjects_read:
            errors = _FRAME.sub("", str(options["traceback"])).splitlines()
            copy = copy | {"options": options | {"traceback": hide(errors)}}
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
                        self._hide(part, certain=not has_plain_key_at(rules, place))
                        if hides_place(rules, place)
                        else self._by_name(part, names)
                        for place, part in enumerate(args)
                    ],
                    "kwargs": self._entries(kwargs, names | set(kwargs) if "**" in rules else names),
                    "options": self._entries(theirs, names) | ours,
                }
            case dict():
                return self._entries(value, names)
            case list():
                return [self._by_name(part, names) for part in value]
            case str() if "://" in value:
                self._hide([password for _, password in _URL_PASSWORD.findall(value)])
        return value

    def _entries(self, entries: dict[str, object], names: set[str]) -> dict[str, object]:
        return {
            name: self._hide(part, certain=not is_plain_key(name, names))
            if name in names or looks_secret(name)
            else self._by_name(part, names)
            for name, part in entries.items()
        }

    def _hide(self, value: object, *, certain: bool = True) -> str:
        for text in _leaves(value):
            text = text[:20_000]  # No error is stored with more.
            if len(text) >= SHORTEST and text not in (self._certain if certain else self._values):
                if certain:
                    self._certain.add(text)
                if len(self._values) < _MOST_VALUES:
                    self._values.add(text)
                self._finder = None
        return MASK

    def _without_values(self, value: object, hide: Callable[[str], str]) -> Any:
        match value:
            case str():
                return hide(value)
            case int() if self._certain and str(value) in self._certain and not isinstance(value, bool):
                return MASK
            case dict():
                return {
                    name if looks_secret(name) else self.name(name): self._without_values(part, hide)
                    for name, part in value.items()
                }
            case list():
                return [self._without_values(part, hide) for part in value]
        return value


class NoMask(Mask):
    """A mask that hides nothing, for `show --reveal`."""

    def __init__(self, message: object) -> None:
        self.message = message

    def result(self, value: object) -> Any:
        return value

    def step(self, name: str, value: object) -> Any:
        return value

    def text(self, text: str) -> str:
        return text

    def name(self, name: str) -> str:
        return name
