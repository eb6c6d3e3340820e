"""The address at which other hosts can reach a worker's metrics."""

import ipaddress
import socket


def advertised(listens_on: str, port: int) -> str:
    """Return the `host:port` that discovery lists for a worker that listens on this address.

    For 0.0.0.0 or ::, it is the address of the worker's own host name. Only the worker can look that up,
    since a pod's or a container's name is in its own hosts file and not in DNS.
    """
    host = listens_on
    if family := {"0.0.0.0": socket.AF_INET, "::": socket.AF_INET6}.get(listens_on):
        try:
            found = [str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None, family)]
        except (OSError, UnicodeError):
            found = []
        host = next(filter(_reachable, found), listens_on)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _reachable(host: str) -> bool:
    address = ipaddress.ip_address(host)
    return not (address.is_loopback or address.is_link_local)
