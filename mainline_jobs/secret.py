"""Which of a kind's arguments are secret, as rules that tools can apply without importing the app.

A rule is one of these:

- The name of an argument, or of a key inside one.
- `#1` for the second positional argument, or `#1+` for that and all after it.
- `**` for every keyword argument.
- `#1=cache_key`, beside `#1`, if that argument is masked only because its name has the word "key".
"""

import functools
import inspect
import re
from collections.abc import Collection, Sequence

from mainline_jobs.errors import OptionError, nearest

# A message carries its rules in this option, so that they apply before any worker has published them.
RULES = "secret_arguments"

# Django's error pages look for similar words, but anywhere in a name, which would hide `author` too.
_CREDENTIAL = re.compile(
    r"token|secret|passw|passphrase|passcode|signature|cookie|credential|authori[sz]ation|authentication"
    r"|(access|api|encryption|master|private|signing|ssh)[_. -]?keys?(?![a-z])"
    r"|(auth|pwd)(?![a-z])|(?<![a-z])(api|pass|dsn)(?![a-z])"
)
# An idempotency key is no secret. It identifies a request, and is often an order's id or the like.
_KEY = re.compile(r"(?<!idempotency)(?<!idempotency[_. -])keys?(?![a-z])")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])")


@functools.lru_cache(maxsize=4096)
def looks_secret(name: str) -> bool:
    words = _words(name)
    return bool(_CREDENTIAL.search(words) or _KEY.search(words))


def is_plain_key(name: str, rules: Collection[str]) -> bool:
    """Whether a name is masked only for the word "key", as `cache_key` is. Its value may be no secret."""
    return looks_secret(name) and name not in rules and not _CREDENTIAL.search(_words(name))


def _words(name: str) -> str:
    return _WORD_BREAK.sub("_", name).lower()


def rules_for(declared: object, parameters: Sequence[inspect.Parameter]) -> list[str]:
    """Build the rules from an actor's `secret` option and its function's parameters."""
    declared = () if declared is None else declared
    if not isinstance(declared, list | tuple | set | frozenset) or {type(name) for name in declared} - {str}:
        raise OptionError(f'secret is a list of names, such as ["card"], not {declared!r}.')
    names = {parameter.name for parameter in parameters}
    for name in set(declared) - names:
        # A name that is no parameter may be a key inside an argument. But one that is close to a parameter's
        # is probably a typo, which would leave the secret showing.
        if hint := nearest(name, names - set(declared), cutoff=0.75):
            raise OptionError(f"secret names {name!r}, which is not one of its parameters.{hint}")
    rules = sorted(declared)
    for place, parameter in enumerate(parameters):
        if parameter.name in declared or looks_secret(parameter.name):
            match parameter.kind:
                case parameter.POSITIONAL_ONLY | parameter.POSITIONAL_OR_KEYWORD:
                    rules.append(f"#{place}")
                    if is_plain_key(parameter.name, declared):
                        rules.append(f"#{place}={parameter.name}")
                case parameter.VAR_POSITIONAL:
                    rules.append(f"#{place}+")
                case parameter.VAR_KEYWORD:
                    rules.append("**")
    return rules


def has_plain_key_at(rules: Collection[str], place: int) -> bool:
    """Whether the argument at `place` is masked only as a plain key.

    It is not if another deploy's rules declare its name as secret, or mask every position from there on.
    """
    named = (rule.partition("=") for rule in rules)
    plain = any(where == f"#{place}" and is_plain_key(name, rules) for where, _, name in named)
    return plain and not hides_place(set(rules) - {f"#{place}"}, place)


def hides_place(rules: Collection[str], place: int) -> bool:
    starts = (rule[1:-1] for rule in rules if rule.startswith("#") and rule.endswith("+"))
    return f"#{place}" in rules or any(start.isdecimal() and int(start) <= place for start in starts)
