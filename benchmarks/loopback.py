"""A relay on 127.0.0.1 that counts, delays, limits and cuts connections. The site benchmarks and tests use it."""

import queue
import socket
import threading
import time
from contextlib import suppress

HOST = "127.0.0.1"
CHUNK = 16_384
BUFFERED_CHUNKS = 32


def free_port():
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


class Relay:
    """One link to a local port. `round_trip` is in seconds, and `bits_per_second` holds for each direction."""

    def __init__(self, port, round_trip=0.0, bits_per_second=float("inf")):
        self._port, self._delay, self._rate = port, round_trip / 2, bits_per_second / 8
        self._server, self._sockets, self._closed = socket.create_server((HOST, 0)), [], False
        self.address = f"{HOST}:{self._server.getsockname()[1]}"
        self.up, self.down = bytearray(), bytearray()  # all that has crossed
        self.connections = 0
        self.silent = False  # while set, bytes vanish and nothing is closed, as when a machine loses power
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed = True
        _shut(self._server)
        self.cut()

    def cut(self):
        while self._sockets:
            _shut(self._sockets.pop())

    def _accept(self):
        while not self._closed:
            try:
                near = self._server.accept()[0]
            except OSError:
                return
            try:
                far = socket.create_connection((HOST, self._port))
            except OSError:
                near.close()
                continue
            self.connections += 1
            self._sockets += [near, far]
            for source, sink, record in ((near, far, self.up), (far, near, self.down)):
                sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line = queue.Queue(BUFFERED_CHUNKS)
                _start(self._read, source, line, record)
                _start(self._write, sink, line)

    def _read(self, source, line, record):
        free_at = 0.0
        with suppress(OSError):
            while chunk := source.recv(CHUNK):
                if not self.silent:
                    record += chunk
                    free_at = max(free_at, time.monotonic()) + len(chunk) / self._rate
                    line.put((free_at + self._delay, chunk))
        line.put(None)

    def _write(self, sink, line):
        for due, chunk in iter(line.get, None):
            time.sleep(max(0.0, due - time.monotonic()))
            with suppress(OSError):
                sink.sendall(chunk)
        if not self.silent:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
