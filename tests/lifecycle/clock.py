"""Simulated time, for the database and the workers alike, so that a seed gives the same run on any machine.

The product's SQL calls `now()` and its kin by their bare names, so functions that come earlier in the search
path take their place. They read sequences, which no transaction hides or rolls back.
"""

import sys
import time
from datetime import UTC, datetime
from types import SimpleNamespace

# Later than any backend's real start, which a rescue compares with a heartbeat.
START = datetime(2100, 1, 1, tzinfo=UTC)
_SQL = f"""
    CREATE SCHEMA clock;
    CREATE SEQUENCE clock.reading;
    CREATE SEQUENCE clock.move;
    SELECT nextval('clock.move');
    CREATE FUNCTION clock.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS $$
        SELECT timestamptz '{START}' + nextval('clock.reading') * interval '1 microsecond'
    $$;
    CREATE FUNCTION clock.statement_timestamp() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$ BEGIN
        RETURN timestamptz '{START}' + pg_sequence_last_value('clock.move') * interval '1 microsecond';
    END $$;
    -- A transaction that stays open across moves says when it began.
    CREATE FUNCTION clock.now() RETURNS timestamptz LANGUAGE plpgsql STABLE AS $$ BEGIN
        RETURN coalesce(nullif(current_setting('clock.began', true), '')::timestamptz, statement_timestamp());
    END $$;
    DO $$ BEGIN
        EXECUTE format('ALTER DATABASE %I SET search_path = clock, pg_catalog, public', current_database());
        EXECUTE format('ALTER DATABASE %I SET synchronous_commit = off', current_database());
    END $$
"""
_SET = "SELECT setval('clock.move', setval('clock.reading', %s))"
# The modules whose decisions depend on the time. The others only measure it, or wait for real things.
_TIMED = (
    "worker.",
    "execution.",
    "store.claims",
    "sending.messages",
    "sending.writer",
    "sending.unconfirmed_sends",
)


def install(connection):
    """In an empty database, before `migrate`: views and defaults keep the functions that they first find."""
    connection.query(_SQL)


class Clock:
    """`now` is the database's time in epoch seconds, and `elapsed` is the workers' monotonic clock."""

    def __init__(self, connection):
        self._connection = connection
        self._milliseconds = 1_000_000
        self._timers = []
        self.elapsed = 1000.0
        self.steps_back = 0  # In seconds, all together.
        self.step_back(0)

    @property
    def now(self):
        return START.timestamp() + self._milliseconds / 1000

    def advance(self, seconds, then):
        """By a millisecond at least, within which each reading takes a microsecond. Also runs a query."""
        milliseconds = max(round(seconds * 1000), 1)
        self._milliseconds += milliseconds
        self.elapsed += milliseconds / 1000
        for timer in [timer for timer in self._timers if timer.due <= self.elapsed]:
            timer.cancel()
            timer.function()
        return self._connection.query(f"{_SET}; {then}", [self._milliseconds * 1000])

    def timer(self, seconds, function):
        """In place of `threading.Timer`."""
        timer = SimpleNamespace(due=self.elapsed + seconds, function=function)
        timer.start = lambda: self._timers.append(timer)
        timer.cancel = lambda: self._timers.remove(timer) if timer in self._timers else None
        return timer

    def step_back(self, seconds):
        """Only the database's clock."""
        self.steps_back += seconds
        self._milliseconds -= seconds * 1000
        self._connection.query(_SET, [self._milliseconds * 1000])

    def take_over(self, monkeypatch, random):
        """Give the workers' code this time, and `random` for its ids and its jitter."""

        def monotonic():
            return self.elapsed

        simulated = SimpleNamespace(
            monotonic=monotonic,
            perf_counter=monotonic,
            time=lambda: self.now,
            time_ns=lambda: round(self.now * 1e6) * 1000,
            sleep=lambda seconds: None,
        )
        for name, module in list(sys.modules.items()):
            if name.startswith(tuple(f"mainline_jobs.{prefix}" for prefix in _TIMED)):
                if getattr(module, "time", None) is time:
                    monkeypatch.setattr(module, "time", simulated)
                if hasattr(module, "perf_counter"):
                    monkeypatch.setattr(module, "perf_counter", monotonic)
                if hasattr(module, "random"):
                    monkeypatch.setattr(module, "random", random)
        monkeypatch.setattr("mainline_jobs.steps.cancellation.threading", SimpleNamespace(Timer=self.timer))
        monkeypatch.setattr("dramatiq.common.uniform", random.uniform)
        messages = sys.modules["mainline_jobs.sending.messages"]
        monkeypatch.setattr(messages, "os", SimpleNamespace(urandom=random.randbytes))
        monkeypatch.setattr(messages.clock, "behind", 0)
