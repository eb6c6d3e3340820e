"""Generated secrets, the ways in which errors quote them, and what counts as giving one away."""

import base64
import html
import json
import re
import reprlib
import shlex
import string
import textwrap
from typing import NamedTuple
from urllib.parse import quote, quote_plus

import pydantic

_ALPHABETS = (
    string.ascii_letters + string.digits,
    string.ascii_letters + string.digits + string.punctuation,
    string.ascii_letters + string.digits + "\\\"'%&+ \n\t<>/" * 4,
    string.ascii_letters + "äöüßéñçøЖдя密码🔑😀",
    string.ascii_lowercase + "    ",
    string.digits,
    "0123456789abcdef",
)


def _pydantic(text):
    try:
        pydantic.TypeAdapter(int).validate_python({"user": "ann", "word": text})
    except pydantic.ValidationError as error:
        return str(error).partition("input_value=")[2].rpartition(", input_type")[0]


ESCAPINGS = {
    "plain": str,
    "repr": repr,
    "ascii": ascii,
    "json": json.dumps,
    "json as unicode": lambda text: json.dumps(text, ensure_ascii=False).replace("/", "\\/"),
    "bytes": lambda text: repr(text.encode()),
    "url": quote,
    "form": quote_plus,
    "html": html.escape,
    "shell": shlex.quote,
    "sql": lambda text: "'" + text.replace("'", "''") + "'",
    "regex": re.escape,
    "option": lambda text: f"-p{text}",
}
# These are undone only when they are applied to the secret itself.
ENCODINGS = {
    "basic": lambda text: base64.b64encode(f"ann:{text}".encode()).decode(),
    "base64": lambda text: base64.urlsafe_b64encode(text.encode()).decode(),
    "hex": lambda text: text.encode().hex(),
}
CUTS = {
    "whole": str,
    "start": lambda text: text[: len(text) * 2 // 3],
    "end": lambda text: text[len(text) // 3 :],
    "ellipsis": lambda text: text[:9] + "..." + text[-9:] if len(text) > 21 else text,
    "reprlib": reprlib.repr,
    "pydantic": _pydantic,
    "wrapped": lambda text: "\n".join(textwrap.wrap(text, 11)),
}


class Case(NamedTuple):
    secret: str
    quoted: str
    how: str


def generate(random):
    alphabet = random.choice(_ALPHABETS)
    secret = "".join(random.choices(alphabet, k=random.choice((5, 6, 8, 12, 16, 32, 64))))
    names = [random.choice([*ESCAPINGS, *(ENCODINGS if len(secret) > 6 else ())])]
    names += random.choices(list(ESCAPINGS), k=random.randrange(3))
    names.insert(random.randrange(1, len(names) + 1), random.choice(list(CUTS)))
    quoted = secret
    for name in names:
        quoted = (ESCAPINGS | ENCODINGS | CUTS)[name](quoted)
    return Case(secret, quoted, ", ".join(names))


def pieces(text, size):
    return {text[n : n + size] for n in range(len(text) - size + 1)}


def given_away(case, shown, size=6):
    """The pieces of the secret that a text has, or the whole of a shorter one."""
    found = pieces(case.secret, min(size, len(case.secret)))
    return sorted(piece for piece in found if piece in shown and piece == piece.strip())
