"""The connections on which jobs run their transactional steps. One that has seen an error is closed."""

from contextlib import asynccontextmanager, contextmanager

import psycopg
import psycopg2

from tests.chaos.client import session_errors


class Connections:
    def __init__(self, url):
        self._url = url
        self._idle, self._idle_async = [], []

    @contextmanager
    def transaction(self):
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = psycopg2.connect(self._url)
        try:
            with session_errors():
                yield connection
                connection.commit()
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)

    @asynccontextmanager
    async def atransaction(self):
        try:
            connection = self._idle_async.pop()
        except IndexError:
            connection = await psycopg.AsyncConnection.connect(self._url)
        try:
            yield connection
            await connection.commit()
        except BaseException:
            await connection.close()
            raise
        self._idle_async.append(connection)
