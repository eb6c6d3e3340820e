"""The aids that the SQL gives the planner, each with the statement that takes it away."""

import re
from typing import NamedTuple

_SETTING = re.compile(r"enable_\w+|jit|plan_cache_mode")
# How a hint or a bound on a scan is spelt, and what would be there without it.
_SPELLINGS = {
    r"\b(state|hold)::text(?= (=|IN|IS|<>))": r"\1",
    r"coalesce\((hold (?:= '\w+'|IN \(.*?\))), false\)": r"\1",
    r"coalesce\(unique_key, ''\)": "unique_key",
    r"coalesce\((set_at <= s.due_at), true\)": "set_at <= coalesce(s.due_at, 'infinity')",
    r'(?<=queue_name) COLLATE "C"(?= =)': "",
    r"(?<=\.id) AND message_id = ANY \(ids\)": "",
    r"BETWEEN jobs_since AND jobs_until": ">= jobs_since",
    r"(?<!fate\(parent\)) OFFSET 0\b": "",  # That one only keeps a subquery from being run four times.
    r" ORDER BY parent(?= LIMIT 1)": "",
    r"NOT cancelled(?= AND mtime >= since)": "cancelled::text = 'false'",
    # On done jobs this is no aid: it chooses the attempts that a reader asks for.
    r"(?<!'done' AND )(?<!'done', false\) AND )\b(run_at|due|noted_at|mtime) >= (jobs_)?since\b": "true",
    r"\brun_at >= lane\.head\b": "true",
    r"\bBETWEEN (jobs_)?since AND\b": "<=",
}
_ROUTINES = """
    SELECT oid::regprocedure::text, proname, coalesce(proconfig, '{}'), pg_get_functiondef(oid) FROM pg_proc
    WHERE pronamespace = 'dramatiq'::regnamespace ORDER BY proname
"""


class Aid(NamedTuple):
    routine: str
    text: str
    removal: str
    is_setting: bool

    def __str__(self):
        return f"{self.routine}: {self.text}"


def aids(database):
    for signature, name, settings, source in database.query(_ROUTINES):
        for setting in settings:
            if _SETTING.fullmatch(key := setting.partition("=")[0]):
                yield Aid(name, setting, f"ALTER ROUTINE {signature} RESET {key}", True)
        for spelling, plain in _SPELLINGS.items():
            for found in re.finditer(spelling, source):
                line = source.count("\n", 0, found.start()) + 1
                without = source[: found.start()] + found.expand(plain) + source[found.end() :]
                yield Aid(name, f"{found[0].strip()} on line {line}", without, False)
