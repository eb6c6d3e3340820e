import socket

import pytest

from mainline_jobs.worker.process.address import advertised


@pytest.mark.parametrize(
    ("listens_on", "own_name_is", "expected"),
    [
        ("0.0.0.0", ["127.0.1.1", "192.0.2.7"], "192.0.2.7:9464"),
        ("::", ["fe80::1%eth0", "2001:db8::7"], "[2001:db8::7]:9464"),
        ("0.0.0.0", ["127.0.1.1"], "0.0.0.0:9464"),
        ("0.0.0.0", None, "0.0.0.0:9464"),
        ("127.0.0.1", ["192.0.2.7"], "127.0.0.1:9464"),
    ],
)
def test_a_pod_that_listens_everywhere_gives_its_address(monkeypatch, listens_on, own_name_is, expected):
    def hosts_file(name, port, family):
        assert name == socket.gethostname()
        if own_name_is is None:
            raise socket.gaierror
        return [(family, 0, 0, "", (address, 0)) for address in own_name_is]

    monkeypatch.setattr(socket, "getaddrinfo", hosts_file)
    assert advertised(listens_on, 9464) == expected
