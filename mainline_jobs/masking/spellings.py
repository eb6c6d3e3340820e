"""Undoing a text's escapes one layer at a time, and mapping positions back to the original text.

Masking unescapes both a secret and a text that may quote it. They then match in some layer, whichever kinds
of escaping were applied, and in whichever order.
"""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

Span = tuple[int, int]

_MOST_LAYERS = 6
_HEX = "[0-9a-fA-F]"


def _utf8(prefix: str) -> str:
    """Return a pattern for one multi-byte UTF-8 character, with each byte written as `prefix` and hex."""
    more = f"(?:{prefix}[89abAB]{_HEX})"
    return f"{prefix}(?:[cdCD]{_HEX}{more}|[eE]{_HEX}{more}{{2}}|[fF][0-4]{more}{{3}})"


_BYTES = "|".join(map(_utf8, (r"\\x", "%")))
_ESCAPE = re.compile(
    rf"(?P<bytes>{_BYTES})"
    rf"|(?P<pair>\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}})"
    rf"|(?:\\x|%)(?P<byte>{_HEX}{{2}})|\\u(?P<short>{_HEX}{{4}})|\\U00(?P<long>(?:0{_HEX}|10){_HEX}{{4}})"
    r"|\\(?P<letter>[nrtbf\W])"
    r"|(?P<entity>&(?:#\d{1,7}|#[xX][0-9a-fA-F]{1,6}|amp|lt|gt|quot|apos);)"
    # A quote as a shell, SQL or CSV writes it inside quotes, and a space in a form.
    r"""|(?P<quote>'"'"'|'\\''|''|"")|\+"""
)
_CONTROLS = dict(zip("nrtbf", "\n\r\t\b\f", strict=True))
_SEPARATORS = re.compile(r"[\W_]+")


def _unescape(escape: re.Match[str]) -> str:
    text = escape[0]
    match escape.lastgroup:
        case "bytes":
            return bytes.fromhex(re.sub(r"\\x|%", "", text)).decode(errors="replace")
        case "pair":
            return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be")
        case "byte" | "short" | "long" as digits:
            return chr(int(escape[digits], 16))
        case "letter":
            return _CONTROLS.get(text[1], text[1])
        case "entity":
            return html.unescape(text)
        case "quote":
            return text[0]
    return " "


@dataclass
class Spelling:
    """A text, which may have been made from a `source` by replacing the matches of a pattern."""

    text: str
    source: tuple[Self, re.Pattern[str], Callable[[re.Match[str]], str]] | None = None

    def origin(self, start: int, end: int) -> Span:
        """Return the span of the original text that these characters came from."""
        if self.source is None:
            return start, end
        starts, ends = self._places
        return self.source[0].origin(starts[start], ends[end - 1])

    @cached_property
    def _places(self) -> tuple[list[int], list[int]]:
        """Where each character starts and ends in the source. Few texts quote a secret, so this is lazy."""
        assert self.source is not None
        source, pattern, replace = self.source
        starts: list[int] = []
        ends: list[int] = []
        copied = 0
        for found in pattern.finditer(source.text):
            length = len(replace(found))
            starts += [*range(copied, found.start()), *[found.start()] * length]
            ends += [*range(copied + 1, found.start() + 1), *[found.end()] * length]
            copied = found.end()
        size = len(source.text)
        return [*starts, *range(copied, size)], [*ends, *range(copied + 1, size + 1)]


def layers(text: str) -> list[Spelling]:
    """Return the text as it is, and after each round of unescaping that changes it."""
    found = [Spelling(text)]
    while len(found) < _MOST_LAYERS and (plainer := _ESCAPE.sub(_unescape, found[-1].text)) != found[-1].text:
        found.append(Spelling(plainer, (found[-1], _ESCAPE, _unescape)))
    return found


def skeleton(of: Spelling) -> Spelling:
    """Keep only letters and digits, in lower case, so that a respaced or recased secret still matches."""
    # U+0130 is the only letter whose lower case is two characters, which would shift the later positions.
    letters = _SEPARATORS.sub("", of.text).replace("\u0130", "i").lower()
    return Spelling(letters, (of, _SEPARATORS, lambda separator: ""))
