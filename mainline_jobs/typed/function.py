"""One function's arguments and result as plain data and back, with errors that name the value."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from mainline_jobs import encoding
from mainline_jobs.errors import MessageError, UnfitItems
from mainline_jobs.model import EVERY_TYPED
from mainline_jobs.typed.annotations import Place, TypeMismatch, annotation_at, is_plain

if TYPE_CHECKING:
    from mainline_jobs.typed.codec import Codec


class Types:
    """Dumps and restores one function's values. `name` is the kind or step that errors mention."""

    def __init__(self, name: str, fn: Callable[..., object], positional: Sequence[str] = ()) -> None:
        self._name = name
        self._fn = fn
        self._positional = positional
        self._codecs: dict[Place, Codec] = {}

    def dump_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[tuple[Any, ...], dict[str, Any], list[int | str]]:
        """The arguments as plain data, and the places of those that the encoder could not write."""
        given: dict[Any, Any] = dict(enumerate(args)) | {**kwargs}
        places = [place for place, value in given.items() if encoding.is_unsupported(value)]
        for place in places:
            given[place] = self._dump(place, given[place], "cannot be sent")
        return tuple(given.pop(n) for n in range(len(args))), given, places

    def restore_arguments(
        self, args: Sequence[object], kwargs: Mapping[str, object], places: Sequence[int | str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given: dict[Any, Any] = dict(enumerate(args)) | {**kwargs}
        if EVERY_TYPED in places:
            places = [place for place in given if self._wants_restoring(place)]
        for place in places:
            # A copy of a message keeps the original's options, but may have fewer arguments.
            if place in given:
                given[place] = self._restore(place, given[place], "cannot run")
        return tuple(given.pop(n) for n in range(len(args))), given

    def restore_items(self, items: list[object], *, typed: bool) -> object:
        """Restore a batch's list. Even plain data is validated, so that one sender cannot fail the others.

        Raises UnfitItems if some of the items do not fit, and MessageError if none does.
        """
        if not (typed or (encoding.is_default() and self._has_item_type)):
            return items
        try:
            return self._restore(0, items, "cannot run")
        except MessageError as error:
            unfit = {n for n, item in enumerate(items) if not self._fits(0, [item])}
            if 0 < len(unfit) < len(items):
                raise UnfitItems(str(error), unfit) from None
            raise

    def dump_result(self, result: object) -> str:
        plain = self._dump(None, result, "ran, but cannot finish")
        return encoding.mark_typed(encoding.encode_result(self._name, plain))

    def restore_result(self, text: str) -> Any:
        return self._restore(None, encoding.decode(text), "is done")

    def parse(self, place: int | str, text: str, plain: object) -> object:
        """Read a command-line argument by its annotation. `plain` is `text` as parsed without one."""
        try:
            annotation = self._annotation(place)
        except TypeMismatch:
            return plain
        if annotation in (str, str | None) and isinstance(plain, int | float):
            return text  # Text that looks like a number, such as a postcode or version 1.10.
        if is_plain(annotation):
            return plain
        problem = None
        # A number is tried as text first, so that 19.90 keeps its last digit as a Decimal.
        for candidate in (text, plain) if isinstance(plain, int | float) else (plain,):
            try:
                value = self._codec(place).restore(candidate)
            except TypeMismatch as error:
                problem = error
            else:
                return value if encoding.is_unsupported(value) else plain
        raise MessageError(f"{self._name!r} cannot be sent: {self._label(place)} {problem}.")

    def names_a_type(self, place: Place) -> bool:
        try:
            self._codec(place)
        except TypeMismatch:
            return False
        return True

    def _wants_restoring(self, place: Place) -> bool:
        try:
            return not is_plain(self._annotation(place))
        except TypeMismatch:
            return False

    @cached_property
    def _has_item_type(self) -> bool:
        return self.names_a_type(0) and get_args(self._annotation(0)) not in ((), (Any,), (object,))

    def _fits(self, place: Place, plain: object) -> bool:
        try:
            self._codec(place).restore(plain)
        except TypeMismatch:
            return False
        return True

    def _dump(self, place: Place, value: object, doing: str) -> Any:
        try:
            return self._codec(place).dump(value)
        except TypeMismatch as error:
            raise MessageError(
                f"{self._name!r} {doing}: {self._label(place)} cannot be encoded "
                f"({encoding.encoder_error(value)}), and {error}. "
                "Give it an annotation that fits, or use plain data, such as an id."
            ) from None

    def _restore(self, place: Place, plain: object, doing: str) -> Any:
        try:
            return self._codec(place).restore(plain)
        except TypeMismatch as error:
            raise MessageError(
                f"{self._name!r} {doing}: {self._label(place)} cannot be restored, since it {error}. "
                "It is still stored: deploy an annotation that fits it, and try again."
            ) from None

    def _codec(self, place: Place) -> "Codec":
        if (codec := self._codecs.get(place)) is None:
            if (annotation := self._annotation(place)) in (Any, object):
                raise TypeMismatch("has no annotation that names a type")
            from mainline_jobs.typed.codec import Codec

            codec = self._codecs[place] = Codec(annotation)
        return codec

    def _annotation(self, place: Place) -> Any:
        try:
            return annotation_at(self._fn, place)
        except Exception as error:
            raise TypeMismatch(f"has an annotation that cannot be evaluated at run time ({error})") from None

    def _label(self, place: Place) -> str:
        return "its result" if place is None else encoding.argument_label(place, self._positional)


def dump_returned(name: str, fn: Callable[..., object], value: object) -> str:
    """Encode what a step's `fn` returned. Raises MessageError, whose text starts with `name`.

    Unlike a job's result, an annotated tuple or StrEnum keeps its type too, since no older code reads it.
    """
    try:
        text = encoding.encode_result(name, value)
    except MessageError:
        if not encoding.is_unsupported(value):
            raise
    else:
        if not _is_json(value):
            with suppress(MessageError):
                return Types(name, fn).dump_result(value)
        return text
    return Types(name, fn).dump_result(value)


def restore_returned(name: str, fn: Callable[..., object], text: str, *, reannotated: bool = False) -> Any:
    """The value that `dump_returned` wrote. Raises MessageError if the annotation no longer fits it.

    Plain data is taken as it is, unless the function has been `reannotated` since.
    """
    if encoding.is_typed(text) or (reannotated and Types(name, fn).names_a_type(None)):
        return Types(name, fn).restore_result(text)
    return encoding.decode(text)


def _is_json(value: object) -> bool:
    if type(value) is dict:
        return all(type(key) is str and _is_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)
