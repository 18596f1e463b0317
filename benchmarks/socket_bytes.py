"""The ledger beside the bytes on the sockets: `python benchmarks/socket_bytes.py [--sites 32]`.

Each site is a `thinwire join` process behind a relay that records its link. The TLS records in the recording give
what TLS adds; what is left above the ledger is framing: thinwire's, gRPC's and HTTP/2's, with greetings and heartbeats.
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from kills import write_files
from loopback import HOST, Relay, free_port

import thinwire
from thinwire.data import no_rows
from thinwire.sites import make_certificates, serve

RECORD_OVERHEAD = 5 + 1 + 16  # TLS 1.3: a header, the content's type and an authentication tag
JOBS = {
    "auto": {"loss": "logistic", "l1": 0.01},
    "eclk": {"loss": "logistic", "l2": 0.01, "method": "eclk"},
}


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


def measure(folder, files, settings):
    port = free_port()
    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(port)) for _ in files]
        for number, (relay, file) in enumerate(zip(relays, files, strict=True)):
            command = ["-m", "thinwire", "join", relay.address, file, "--certs", folder / f"s{number:04}"]
            command += ["--min-level-rows", "1"]  # sparse columns are rare
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            stack.enter_context(subprocess.Popen([sys.executable, *command], **quiet))
        meter = Meter(relays)
        result = serve(
            listen=f"{HOST}:{port}", sites=len(files), certs=folder / "coordinator", callback=meter, **settings
        )
    return result, meter


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=4)
    count = parser.parse_args().sites
    with TemporaryDirectory() as name:
        folder = Path(name)
        files = write_files(folder, [100] * count, width=100)
        make_certificates(folder, HOST, [f"s{number:04}" for number in range(count)])
        for job, settings in JOBS.items():
            result, meter = measure(folder, files, settings)
            alone = thinwire.fit([no_rows(), *files], **settings)
            same = np.array_equal(result.coef, alone.coef) and result.bytes_total == alone.bytes_total
            carried = sum(len(relay.up) + len(relay.down) for relay in meter.relays)
            payload, framing, tls = meter.per_message()
            once = (carried - result.bytes_total - meter.messages * (framing + tls)) / count
            print(
                f"{job} on {count} sites: {result.rounds} rounds in {result.seconds:.2f} s; "
                f"model and ledger {'equal' if same else 'DIFFER from'} those of one process\n"
                f"  ledger {result.bytes_total:,} B, sockets {carried:,} B\n"
                f"  per message: {payload:.0f} B of payload, {framing:.0f} B of framing, {tls:.0f} B of TLS\n"
                f"  per link, once: {once:,.0f} B for certificates, greetings and the set-up's framing"
            )


if __name__ == "__main__":
    main()
