"""Digests of what a step was called with, by which a replay notices that it has reached another call.

Only data counts. A connection or a client does not, and nor does anything that the call itself changes, since
a replay does not make the call.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any
from zlib import crc32

import dramatiq

from mainline_jobs.names import Kinds
from mainline_middleware.digests import description_of, digest_of, id_of

_KINDS = "@kinds"  # The entry for a step.call's kinds. No real argument can have this name.
_IMMUTABLE = frozenset((str, int, bool, float, bytes, type(None)))

# For each function's code, its digest, and the variables that it takes from the job's own functions.
_known_code: dict[CodeType, tuple[str, list[tuple[int, str]]]] = {}


@dataclass(slots=True)
class Digests:
    """What one step was called with. It is stored as the text that `str` gives and `parse` reads."""

    function: str
    annotation: str
    # For an awaited step: the path of its asyncio task, a dot, and its number among the task's steps of
    # that name.
    branch: str
    arguments: dict[str, str]  # By position or name.
    place: int = 0  # Its number among all of the run's steps, whatever their names.
    # Whether the job was handling an error that no step had raised, which a replay may not meet again.
    after_own_error: bool = False

    @classmethod
    def parse(cls, text: str) -> "Digests":
        function, annotation, branch, place, *rest = text.split(" ")
        arguments = dict(zip(rest[::2], rest[1::2], strict=True))
        return cls(function, annotation, branch, arguments, int(place.rstrip("!")), place.endswith("!"))

    def __str__(self) -> str:
        mark = "!" if self.after_own_error else ""
        text = f"{self.function} {self.annotation} {self.branch} {self.place}{mark}"
        for place, digest in self.arguments.items():
            text = f"{text} {place} {digest}"
        return text

    def has_annotation_of(self, stored: str) -> bool:
        return stored.split(" ", 2)[1] == self.annotation

    def same_task(self, other: "Digests") -> bool:
        return self.branch.rpartition(".")[:2] == other.branch.rpartition(".")[:2]

    def difference(self, other: "Digests") -> str | None:
        """The place of an argument that both have, with different values. A deploy may add or remove one."""
        theirs = other.arguments
        for at, digest in self.arguments.items():
            if theirs.get(at, digest) != digest and not (at == _KINDS and _same_kinds(digest, theirs[at])):
                return "messages" if at == _KINDS else at
        return None


def of_run(
    fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], branch: str
) -> Digests:
    while isinstance(fn, partial):
        args, kwargs = (*fn.args, *args), {**fn.keywords, **kwargs}
        fn = fn.func
    arguments = {}
    for position, value in enumerate(args):
        if digest := digest_of(value):
            arguments[str(position + 1)] = digest
    for name, value in kwargs.items():
        if name.isidentifier() and (digest := digest_of(value)):
            arguments[name] = digest
    if type(fn) is MethodType:
        if (id := id_of(fn.__self__)) is not None and (digest := digest_of(id)):
            arguments["self"] = digest
        fn = fn.__func__
    if type(fn) is not FunctionType:
        return Digests(
            _text_digest(getattr(fn, "__qualname__", type(fn).__qualname__)), "", branch, arguments
        )
    function, variables = _known_code.get(fn.__code__) or _read_code(fn)
    for place, name in variables:
        try:
            # A negative place is that of a default, as in `lambda item=item: ship(item)`.
            value = (
                (fn.__defaults__ or ())[place] if place < 0 else (fn.__closure__ or ())[place].cell_contents
            )
        except (ValueError, IndexError):  # The variable has no value yet.
            continue
        if digest := digest_of(value):
            arguments[name] = digest
    return Digests(function, _annotation(fn), branch, arguments)


def note_scope(fn: Callable[..., object]) -> None:
    """Find a function's variables now, for an `of_run` that another task will call."""
    if type(fn) is FunctionType and fn.__code__ not in _known_code:
        _read_code(fn)


def of_call(messages: Iterable[dramatiq.Message[Any]], branch: str, kinds: Kinds) -> Digests:
    """Digest a step.call. Its kinds are kept apart, with all their names, so a deploy may rename one."""
    digest, called = 0, dict[str, int]()
    for message in messages:
        which = called.setdefault(message.actor_name, len(called))
        digest = crc32(f"{which} {description_of(message)}".encode(errors="replace"), digest)
    names = ",".join("|".join(sorted(map(_text_digest, kinds.all_names(name)))) for name in called)
    return Digests("", "", branch, {"messages": f"{digest:x}", _KINDS: names or "-"})


def _same_kinds(ours: str, theirs: str) -> bool:
    pairs = zip(ours.split(","), theirs.split(","), strict=False)  # The messages' digest has their number.
    return all(set(one.split("|")) & set(other.split("|")) for one, other in pairs)


def may_change(fn: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call could change anything that `of_run` has digested."""
    plain = type(fn) is FunctionType and not (fn.__closure__ or fn.__defaults__ or kwargs)
    return not (plain and _IMMUTABLE.issuperset(map(type, args)))


def unchanged(before: Digests, after: Digests) -> Digests:
    """The digests without those of the arguments that the step's function has changed."""
    if before.arguments == after.arguments:
        return before
    return replace(before, arguments=dict(before.arguments.items() & after.arguments.items()))


def _read_code(fn: FunctionType) -> tuple[str, list[tuple[int, str]]]:
    code = fn.__code__
    variables: list[tuple[int, str]] = []
    if "<locals>" in code.co_qualname and (scopes := _scopes_around(code)):
        own = {name for scope in scopes for name in scope.co_cellvars}
        variables = [(place, name) for place, name in enumerate(code.co_freevars) if name in own]
        parameters = code.co_varnames[: code.co_argcount]
        variables += [(place, parameters[place]) for place in range(-len(fn.__defaults__ or ()), 0)]
    identity = fn.__qualname__.rpartition(".")[2]
    if identity == "<lambda>":
        constants = [constant for constant in code.co_consts if isinstance(constant, str | int | float)]
        identity = repr((code.co_names, code.co_freevars, constants))
    known = _text_digest(identity), variables
    if not hasattr(fn, "__wrapped__"):  # A decorator's code serves many functions.
        _known_code[code] = known
    return known


def _scopes_around(code: CodeType) -> list[CodeType]:
    """The job's running functions in which this one was defined. Variables of other scopes are ignored."""
    scopes = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and not str(frame.f_globals.get("__name__")).startswith("mainline_middleware."):
        if code.co_qualname.startswith(f"{frame.f_code.co_qualname}.<locals>."):
            scopes.append(frame.f_code)
        frame = frame.f_back
    return scopes


def _annotation(fn: FunctionType) -> str:
    try:
        annotations = fn.__annotations__
    except NameError:  # From Python 3.14 they are evaluated here.
        return ""
    if "return" not in annotations:
        return ""
    annotation = annotations["return"]
    return _class_digest(annotation) if type(annotation) is type else _text_digest(repr(annotation))


@lru_cache(maxsize=1024)
def _class_digest(cls: type) -> str:
    return _text_digest(repr(cls))


def _text_digest(text: object) -> str:
    return f"{crc32(str(text).encode(errors='replace')):x}"
