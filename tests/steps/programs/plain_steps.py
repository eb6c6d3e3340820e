"""The step API as it would be if nothing were ever stored: a step is a call, and a wait returns."""

import asyncio
import inspect
from functools import partial


class Refused(BaseException):
    pass


class Cancelled(BaseException):
    pass


class ResultFailure(Exception):
    orig_exc_type = "Mistake"


class PlainSteps:
    """A blocking method runs its awaited twin."""

    def __init__(self, oracle, options=None):
        self.oracle, self.options = oracle, options

    def __getattr__(self, name):
        twin = object.__getattribute__(self, f"a{name}")
        return lambda *args, **kwargs: self.oracle.loop.run_until_complete(twin(*args, **kwargs))

    def with_options(self, **options):
        return PlainSteps(self.oracle, options)

    async def arun(self, name, fn, /, *args, **kwargs):
        oracle, options, retries = self.oracle, self.options, 0
        await oracle.heed_cancel()
        while True:
            try:
                return await self._try(partial(fn, *args, **kwargs))
            except Exception as error:
                if options is None:
                    oracle.unsettled.add(oracle.latest)
                    oracle.unsettled_errors.append(error)
                    raise
                again = options.get("retry_when", lambda retries, _: retries < options["max_retries"])
                if isinstance(error, options.get("throws", ())) or not again(retries, error):
                    oracle.final_errors.append(error)
                    raise
            retries += 1
            with oracle.transactions.rolled_back_meanwhile():
                await oracle.wait(options["min_backoff"])

    async def _try(self, fn):
        limit = (self.options or {}).get("time_limit")
        with self.oracle.transactions.savepoint(of_step=True):
            async with asyncio.timeout(limit and limit.total_seconds()):
                value = await value if inspect.isawaitable(value := fn()) else value
        if type(value) is object:
            raise self.oracle.stop(Refused())
        return value

    async def asleep(self, name, duration):
        await self.oracle.heed_cancel()
        await self.oracle.wait(duration)

    async def await_for(self, name, *, timeout=None):
        return (await self.await_for_any(name, [name], timeout=timeout))[1]

    async def await_for_any(self, name, signals, *, timeout=None):
        return self._in_time(await self.oracle.wait(timeout, signals=tuple(signals)))

    async def await_for_event(self, name, *, timeout=None):
        return self._in_time(await self.oracle.wait(timeout, event=name))[1]

    def _in_time(self, arrival):
        if arrival is None:
            self.oracle.final_errors.append(error := TimeoutError())
            raise error
        return arrival

    async def acall(self, name, children, *, return_exceptions=False):
        await self.oracle.heed_cancel()
        began, sent = self.oracle.hour, self.oracle.story.children
        try:
            await self.oracle.wait(children[-1].duration if children else None, at_once=not children)
        finally:
            # A call that is given up at once need not have sent anything.
            sent |= {child.name: self.oracle.hour > began for child in children}
        results = [child.name if child.succeeds else ResultFailure() for child in children]
        if not return_exceptions and not all(child.succeeds for child in children):
            raise ResultFailure
        return results
