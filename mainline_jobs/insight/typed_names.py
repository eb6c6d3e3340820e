"""Forgiving a typed name's case and stray spaces. A name that exists as typed is never changed."""

import re
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple, TypeVar

from mainline_jobs.store import Database
from mainline_jobs.store.filter import Filter
from mainline_jobs.store.reading import names
from mainline_jobs.store.reading.names import Named

T = TypeVar("T")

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
    return _look_up(database, sort, typed).name


def meant_filter(database: Database, typed: Filter) -> Filter:
    """Correct a filter's names. If no job can have one of them, the filter is also narrowed to no ids."""
    tenant, error = _look_up(database, "tenant", typed.tenant), _look_up(database, "error", typed.error)
    return replace(
        typed,
        kind=meant(database, "kind", typed.kind),
        tenant=tenant.name,
        error=error.name,
        # No index has tenants or errors. The look-up has read every job, so a list need not do it again.
        ids=[] if tenant.is_nowhere or error.is_nowhere else typed.ids,
    )


def read_meant(database: Database, typed: Filter, read: Callable[[Filter], T]) -> tuple[Filter, T]:
    """Return the corrected filter, and what `read` gives for it.

    Looking up a tenant with few jobs is slow, and most are typed correctly. So we read as typed meanwhile.
    """
    guess = replace(meant_filter(database, replace(typed, tenant=None)), tenant=typed.tenant)
    if typed.tenant is None:
        return guess, read(guess)
    with ThreadPoolExecutor(1) as aside:
        tenant = aside.submit(meant, database, "tenant", typed.tenant)
        found = read(guess)
    wanted = replace(guess, tenant=tenant.result())
    return wanted, found if wanted == guess else read(wanted)


class _Meant(NamedTuple):
    name: str | None
    is_nowhere: bool = False


def _look_up(database: Database, sort: Named, typed: str | None) -> _Meant:
    if not typed:
        return _Meant(None)
    tidy = tidied(typed)
    first = names.first_alike(database, sort, typed, tidy)
    if first == typed or (first is not None and names.exists(database, sort, typed)):
        return _Meant(typed)
    if not tidy:
        return _Meant(None)
    alike = [] if first is None else names.alike(database, sort, tidy)
    if sort == "error" and not alike and (pasted := _AS_IN_A_TRACEBACK.fullmatch(tidy)):
        # This was pasted from a traceback. Drop its message, and then one module at a time, since a type's
        # own name may contain a dot.
        return _look_up(database, sort, pasted["type"] if pasted["text"] else pasted["rest"])
    return _Meant(alike[0] if len(alike) == 1 else tidy, is_nowhere=first is None)
