"""Forgiving a typed name's case and stray spaces. A name that exists as typed is never changed."""

import re
import unicodedata
from dataclasses import replace

from mainline_jobs.store import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import names
from mainline_jobs.store.reading.names import Named

_AS_IN_A_TRACEBACK = re.compile(r"(?P<type>[\w<>.]+)(?P<text>:.*)|[\w<>]+\.(?P<rest>[\w<>.]+)")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u2060\ufeff"))
_OTHER_SPACE = re.compile(r"[^\S ]")


def tidied(typed: str) -> str:
    """Remove invisible characters, turn other white space into plain spaces, and strip the ends."""
    return _OTHER_SPACE.sub(" ", typed.translate(_INVISIBLE)).strip()


def folded(typed: str) -> str:
    """Return a form for comparing names, which ignores case, spacing and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(tidied(typed).split())).casefold()


def meant(database: Database, sort: Named, typed: str | None) -> str | None:
    """Return the one known name that the text matches, or else the tidied text."""
    if not typed:
        return None
    tidy = tidied(typed)
    # No index has tenants, so this comes first: a name that is nowhere then costs one scan and not two.
    is_known = names.any_alike(database, sort, typed, tidy)
    if is_known and names.exists(database, sort, typed):
        return typed
    if not tidy:
        return None
    alike = names.alike(database, sort, tidy) if is_known else []
    if sort == "error" and not alike and (pasted := _AS_IN_A_TRACEBACK.fullmatch(tidy)):
        # This was pasted from a traceback. Drop its message, and then one module at a time, since a type's
        # own name may contain a dot.
        return meant(database, sort, pasted["type"] if pasted["text"] else pasted["rest"])
    return alike[0] if len(alike) == 1 else tidy


def meant_filter(database: Database, typed: Filter) -> Filter:
    return replace(
        typed,
        kind=meant(database, "kind", typed.kind),
        tenant=meant(database, "tenant", typed.tenant),
        error=meant(database, "error", typed.error),
    )
