"""A relay on 127.0.0.1 that counts, delays, limits and cuts connections. The site benchmarks and tests use it."""

import queue
import socket
import threading
import time
from contextlib import suppress

import numpy as np

RECORD_OVERHEAD = 5 + 1 + 16  # TLS 1.3: a header, the content's type and an authentication tag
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


def records(stream):
    """How many TLS records a recording holds."""
    at = count = 0
    while at < len(stream):
        at, count = at + 5 + int.from_bytes(stream[at + 3 : at + 5]), count + 1
    return count


class Meter:
    """A callback for the coordinator. It reads the relays after the first step and after the latest, and the ledger and
    the count of messages with them, which leaves out the connections' opening and closing.
    """

    def __init__(self, relays):
        self.relays, self.readings, self.messages = relays, [], 0

    def __call__(self, run, progress):
        engine = run.network.engine
        if not self.readings:
            engine.gather, engine.broadcast = self._counted(engine.gather), self._counted(engine.broadcast)
        streams = [bytes(stream) for relay in self.relays for stream in (relay.up, relay.down)]
        self.readings[1:] = [(run.network.ledger.bytes_total, self.messages, streams)]

    def per_message(self):
        """The mean bytes of payload, framing and TLS."""
        first, last = (
            np.array([payload, messages, sum(map(len, streams)), sum(map(records, streams))])
            for payload, messages, streams in self.readings
        )
        payload, messages, carried, count = last - first
        return np.array([payload, carried - payload - RECORD_OVERHEAD * count, RECORD_OVERHEAD * count]) / messages

    def _counted(self, operation):
        def counted(message):
            self.messages += len(self.relays)
            return operation(message)

        return counted


def _start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
