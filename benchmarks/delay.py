"""A proxy that holds each request to PostgreSQL for a millisecond, as a network would."""

import socket
import sys
import threading
import time
from contextlib import suppress

# A sleep overshoots by about the difference.
DELAY = 0.00092


def pump(source: socket.socket, sink: socket.socket, delay: float) -> None:
    with suppress(OSError), source, sink:
        while data := source.recv(2**20):
            if delay:
                time.sleep(delay)
            sink.sendall(data)


def serve(listen: str, upstream: str) -> None:
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(listen)
    listener.listen(200)
    print("ready", flush=True)
    while True:
        client, _ = listener.accept()
        server = socket.socket(socket.AF_UNIX)
        server.connect(upstream)
        threading.Thread(target=pump, args=(client, server, DELAY), daemon=True).start()
        threading.Thread(target=pump, args=(server, client, 0), daemon=True).start()


if __name__ == "__main__":
    serve(*sys.argv[1:])
