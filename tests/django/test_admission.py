"""How processes and queues share a server's connections, with a count in place of the server."""

from unittest.mock import Mock

from mainline_jobs.django.admission import Admission, ConnectionRequest
from mainline_jobs.store.free_slots import ConnectionLimit


class Server:
    def __init__(self, allowed, used=0):
        self.allowed, self.used = allowed, used
        self.connections = []

    @property
    def free(self):
        return self.allowed - self.used - sum(not one.closed for one in self.connections)

    def fill(self, process, queue, most=1000):
        """Connect jobs until one may not keep its connection, and return the others'."""
        kept = []
        while self.free and len(kept) < most:
            request, connection = ConnectionRequest(Mock(queue=queue)), Mock(closed=False)
            process._admitted.append(request)
            self.connections.append(connection)
            process.note_count([ConnectionLimit(self.allowed, self.free)])
            if not process.confirm(request, connection):
                connection.closed = True
                process.leave(lambda other, request=request: other is request)
                break
            kept.append(connection)
        return kept


def new_process():
    return Admission(idle=lambda: 0)


def test_a_busy_queue_leaves_the_reserve_and_other_queues_may_use_half_of_it():
    server, process = Server(100), new_process()
    assert len(server.fill(process, "busy")) == 80
    assert [len(server.fill(process, f"queue {n}")) for n in range(12)] == [1] * 10 + [0] * 2
    assert server.free == 10


def test_a_process_gets_the_last_connection_if_its_jobs_have_none():
    assert len(Server(100, used=99).fill(new_process(), "work")) == 1


def test_a_process_that_came_late_catches_up_although_the_first_always_asks_first():
    server, first, late = Server(60, used=20), new_process(), new_process()
    held_by_first, held_by_late = server.fill(first, "work"), []
    assert len(held_by_first) == 20
    for _ in range(20):
        held_by_first.pop().closed = True
        held_by_first += server.fill(first, "work")
        held_by_late += server.fill(late, "work")
    assert (len(held_by_first), len(held_by_late)) == (10, 10)
