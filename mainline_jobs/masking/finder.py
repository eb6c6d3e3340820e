"""Finding secrets in a text.

The rule: once escapes are undone, any four characters in a row from a secret are hidden. So are six of its
letters and digits with other separators, in another case, or as base64 or hex. A short run of plain letters
or of digits counts only where it is not part of a longer word or number, or unrelated text would be hidden.
"""

import base64
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import Literal

from mainline_jobs.masking.spellings import Span, Spelling, layers, skeleton

Parts = Literal["all", "all but words", "none"]

MASK = "********"
SHORTEST = 3  # A shorter secret would match too much.

_PIECE, _LOOSE_PIECE = 4, 6
# Past so many characters of the secrets, or in a longer text, only whole secrets are looked for.
_MOST_INDEXED = _LONGEST_TEXT = 100_000
_PLAIN = re.compile(r"[ _./:-]*(\d+|[A-Z]?[a-z]+(?:[ _./-][a-z]+)*)[ _./:-]*")
_WORD = re.compile(r"[ _./:-]?[A-Z]?[a-z]{2,11}[ _./:-]?")
_CUT = re.compile(r" ?\[\.\.\.\] ?|\.{3,}|…")
_OPTION = re.compile(r"(?<![^\W_])-[a-zA-Z]")  # As in `mysql -ppassword`.


class _Index:
    """Some texts, and every piece of them that has a given size."""

    def __init__(self, texts: Iterable[str], size: int) -> None:
        self.texts = sorted(set(texts), key=len)
        self._size = size

    @cached_property
    def _pieces(self) -> set[str]:
        pieces: set[str] = set()
        for text in self.texts:
            pieces.update(self._pieces_of(text))
            if len(pieces) > _MOST_INDEXED:
                break
        return pieces

    def _pieces_of(self, text: str) -> list[str]:
        return [text[start : start + self._size] for start in range(len(text) - self._size + 1)]

    def wholes_in(self, text: str) -> Iterator[Span]:
        for one in self.texts:
            start = text.find(one)
            while start >= 0:
                yield start, start + len(one)
                start = text.find(one, start + len(one))

    def runs_in(self, text: str) -> list[Span]:
        known, size = self._pieces, self._size
        return _joined((n, n + size) for n, piece in enumerate(self._pieces_of(text)) if piece in known)


class Finder:
    """`public` are texts that are shown anyway. A part of a secret that they show is not hidden elsewhere."""

    def __init__(self, secrets: Collection[str], public: Collection[str] = ()) -> None:
        self._secrets = secrets
        self._public = public
        spelt = [layer for secret in secrets for layer in layers(secret)]
        self._exact = _Index((layer.text for layer in spelt if len(layer.text) >= SHORTEST), _PIECE)
        encoded = [layers(text)[0] for secret in secrets for text in _encodings(secret)]
        bare = (skeleton(layer).text for layer in (*spelt, *encoded))
        self._loose = _Index((text for text in bare if len(text) >= _LOOSE_PIECE), _LOOSE_PIECE)

    def hide(self, text: str, parts: Parts) -> str:
        """Mask each whole secret in the text. `parts` says which fragments of a secret to mask as well."""
        if not self._secrets or len(text) < SHORTEST:
            return text
        unescaped = layers(text)
        bare = skeleton(unescaped[-1])
        found = list(self._wholes(unescaped, bare))
        if parts != "none" and len(text) <= _LONGEST_TEXT:
            found += [
                span
                for span in self._parts(unescaped, bare)
                if parts == "all" or not _WORD.fullmatch(text, *span)
            ]
        kept: list[str] = []
        copied = 0
        for start, end in _joined(found):
            if start > copied or not kept:  # Two that touch get one mask.
                kept.append(text[copied:start])
            copied = end
        return MASK.join([*kept, text[copied:]])

    def _wholes(self, unescaped: Iterable[Spelling], bare: Spelling) -> Iterator[Span]:
        for layer in unescaped:
            for span in _standing_out(layer.text, self._exact.wholes_in(layer.text), fewest=0):
                yield layer.origin(*span)
        yield from (bare.origin(*span) for span in self._loose.wholes_in(bare.text))

    def _parts(self, unescaped: Iterable[Spelling], bare: Spelling) -> Iterator[Span]:
        for layer in unescaped:
            runs = _standing_out(layer.text, self._exact.runs_in(layer.text), fewest=_PIECE)
            yield from self._not_public(layer, [*runs, *self._beside_cuts(layer.text)])
        yield from self._not_public(bare, self._loose.runs_in(bare.text))

    def _beside_cuts(self, text: str) -> Iterator[Span]:
        """The start of a secret before an ellipsis, and its end after one, however little is left."""
        for cut in _CUT.finditer(text):
            starts, ends = self._edges
            for size in range(2, _LOOSE_PIECE):
                if size <= cut.start() and text[cut.start() - size : cut.start()] in starts:
                    yield cut.start() - size, cut.start()
                if cut.end() + size <= len(text) and text[cut.end() : cut.end() + size] in ends:
                    yield cut.end(), cut.end() + size

    @cached_property
    def _edges(self) -> tuple[set[str], set[str]]:
        sizes, texts = range(2, _LOOSE_PIECE), self._exact.texts
        return {one[:n] for one in texts for n in sizes}, {one[-n:] for one in texts for n in sizes}

    def _not_public(self, layer: Spelling, spans: Iterable[Span]) -> list[Span]:
        return [layer.origin(start, end) for start, end in spans if layer.text[start:end] not in self._shown]

    @cached_property
    def _shown(self) -> str:
        shown = layers("\0".join(self.hide(text, "none") for text in self._public))
        return "\0".join(layer.text for layer in (*shown, skeleton(shown[-1])))


def _encodings(secret: str) -> Iterator[str]:
    """The secret as hex, and as base64 at each alignment, since a Basic header puts a name before it."""
    data = secret.encode(errors="replace")
    if len(data) >= _LOOSE_PIECE:
        yield data.hex()
        for skipped in range(3):
            yield base64.b64encode(data[skipped:]).decode()


def _standing_out(text: str, matches: Iterable[Span], fewest: int) -> list[Span]:
    """Drop the matches that are only a few ordinary letters or digits inside a longer word or number."""
    kept = []
    for start, end in matches:
        if end - start < _LOOSE_PIECE and (plain := _PLAIN.fullmatch(text, start, end)):
            start, end = plain.span(1)
            continues = str.isdigit if plain[1].isdigit() else str.isalpha
            is_option = start >= 2 and _OPTION.match(text, start - 2, start)
            follows = start > 0 and continues(text[start - 1]) and not is_option
            if end - start < fewest or follows or continues(text[end : end + 1]):
                continue
        kept.append((start, end))
    return kept


def _joined(spans: Iterable[Span]) -> list[Span]:
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start < joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        else:
            joined.append((start, end))
    return joined
