"""The audit record, in words."""

import re
from collections.abc import Mapping

from mainline_jobs.insight.text import exact_duration
from mainline_jobs.options import job_id
from mainline_jobs.sending.options import check_key
from mainline_jobs.store.reading.audit import AuditFilter, AuditRow


def audit_filter(typed: Mapping[str, str | None], before: int | None = None) -> AuditFilter:
    who, action, tenant, job = (
        check_key(name, text) if (text := (typed.get(name) or "").strip()) else None
        for name in ("who", "action", "tenant", "job")
    )
    return AuditFilter(who, action and action.lower(), tenant, job and job_id(job), before)


def action_text(entry: AuditRow) -> str:
    """Describe the action, as in "set budget to 6", "pause for 10 min" or "signal approve"."""
    return " ".join(filter(None, (entry.action, entry.name, _value_text(entry))))


def _value_text(entry: AuditRow) -> str:
    if entry.value is None:
        return ""
    if not entry.action.startswith("pause"):
        return f"to {entry.value}"
    # A pause's value is "until TIME", or "for N s".
    length = re.fullmatch(r"for (\S+) s", entry.value)
    return f"for {exact_duration(float(length[1]))}" if length else entry.value


def filter_text(entry: AuditRow) -> str:
    """Describe what the action was applied to. The caller adds the job, if the action named one."""
    more = dict(entry.filter or {})
    named, same_message = more.pop("named", None), more.pop("same_message", None)
    chosen = {"queue": entry.queue, "kind": entry.kind, "tenant": entry.tenant} | more
    parts = [
        named and f"{named:,} named jobs",
        *(f"{name} {value}" for name, value in chosen.items() if value is not None),
        same_message and "one message",
        "an erased tenant" if entry.erased else None,
    ]
    return ", ".join(filter(None, parts))
