"""Working out when a schedule ticks. These functions read no database: the caller gives the time."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError, available_timezones

from cronsim import CronSim, CronSimError

from mainline_jobs.errors import OptionError, nearest

CATCH_UP = ("latest", "all", "none")
SHORTEST = timedelta(milliseconds=100)
LONGEST = timedelta(days=36_500)
_EPOCH = datetime.fromtimestamp(0, UTC)


@dataclass(frozen=True)
class Due:
    """What to do about a schedule now: send `ticks`, then wait until `following`."""

    ticks: list[datetime]
    following: datetime
    passed_over: bool  # Whether `catch_up` has dropped any tick.


@dataclass(frozen=True)
class Schedule:
    cron: str | None = None
    timezone: str = "UTC"
    every: float | None = None  # In seconds. Ticks fall on its multiples since the epoch.
    catch_up: str = "latest"
    overlap: bool = True

    @property
    def spec(self) -> dict[str, object]:
        """The fields that the database stores as JSON. `overlap` has a column of its own."""
        return {name: value for name, value in asdict(self).items() if name != "overlap"}

    def after(self, moment: datetime) -> datetime:
        """The first tick later than `moment`, in UTC."""
        if self.every is not None:
            period = timedelta(seconds=self.every)
            return _EPOCH + ((moment - _EPOCH) // period + 1) * period
        assert self.cron is not None
        # In the hour that repeats in autumn, the next time on the clock may already have passed.
        ticks = (
            tick.astimezone(UTC) for tick in CronSim(self.cron, moment.astimezone(ZoneInfo(self.timezone)))
        )
        return next(tick for tick in ticks if tick > moment)

    def due(self, next_tick: datetime, now: datetime, watched_since: datetime, most: int = 500) -> Due:
        """Choose the ticks to send, now that `next_tick` has come.

        A tick before `watched_since` was missed while no worker was running.
        """
        if self.catch_up == "all":
            ticks = [next_tick]
            while (following := self.after(ticks[-1])) <= now and self.overlap and len(ticks) < most:
                ticks.append(following)
            return Due(ticks, following, passed_over=False)
        latest = self._latest(next_tick, now)
        ticks = [] if self.catch_up == "none" and latest < watched_since else [latest]
        return Due(ticks, self.after(now), passed_over=ticks != [next_tick])

    def _latest(self, first: datetime, now: datetime) -> datetime:
        # Look back in doubling steps, so that catching up on a year takes few more steps than on a minute.
        span = SHORTEST
        while (tick := first if now - span <= first else self.after(now - span)) > now:
            span *= 2
        while (following := self.after(tick)) <= now:
            tick = following
        return tick


def schedule_of(owner: str, options: Mapping[str, Any]) -> Schedule | None:
    """Return the schedule in these options, if any. An OptionError starts with `owner`."""
    cron, zone, every, catch_up = (options.get(name) for name in ("cron", "timezone", "every", "catch_up"))
    overlap = options.get("overlap")

    def refuse(problem: str) -> OptionError:
        return OptionError(f"{owner}: {problem}")

    if cron is not None and every is not None:
        raise refuse("it has both cron and every. Keep one of them.")
    if zone is not None and cron is None:
        raise refuse("timezone only applies to cron. Add cron=..., or remove it.")
    if cron is None and every is None:
        for name in ("catch_up", "overlap"):
            if options.get(name) is not None:
                raise refuse(f"{name} only applies to a schedule. Add cron=... or every=..., or remove it.")
        return None
    if catch_up is not None and catch_up not in CATCH_UP:
        raise refuse(f"catch_up is 'latest', 'all' or 'none', not {catch_up!r}.{nearest(catch_up, CATCH_UP)}")
    if not isinstance(overlap, bool | None):
        raise refuse(f"overlap is True or False, not {overlap!r}.")
    catch_up, overlap = catch_up or "latest", overlap is not False
    if every is not None:
        if not isinstance(every, timedelta) or not SHORTEST <= every <= LONGEST:
            raise refuse(
                f"every is a timedelta from 0.1 s to 100 years, such as timedelta(minutes=5), not {every!r}."
            )
        return Schedule(every=every.total_seconds(), catch_up=catch_up, overlap=overlap)

    zone = "UTC" if zone is None else str(zone)
    try:
        ZoneInfo(zone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        hint = nearest(zone, available_timezones()) or " Give an IANA name, such as 'Europe/Berlin'."
        raise refuse(f"there is no timezone {zone!r}.{hint}") from None
    schedule = Schedule(" ".join(str(cron).split()), zone, catch_up=catch_up, overlap=overlap)
    try:
        # cronsim would take a sixth field for seconds, and then run a daily job twice in autumn.
        if len(str(cron).split()) == 6:
            raise CronSimError("it has six fields (for seconds, use every=...)")
        schedule.after(datetime.now(UTC))
    except (CronSimError, StopIteration) as error:
        raise refuse(
            f"cron={cron!r} cannot be used: {str(error).lower() or 'it never ticks'}. "
            "Give minute, hour, day, month and weekday, such as '0 2 * * *'."
        ) from None
    return schedule
