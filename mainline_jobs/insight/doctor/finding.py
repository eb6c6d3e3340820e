"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """An error means that jobs are not running, or soon will not be. A warning leaves time to act."""

    check: str
    severity: Literal["error", "warning"]
    problem: str
    fix: str
