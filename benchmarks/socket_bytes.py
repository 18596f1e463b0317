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

import common  # noqa: F401 (finds tests/support)
import numpy as np
from loopback import HOST, Meter, Relay, free_port
from processes import write_files

import thinwire
from thinwire.data import no_rows
from thinwire.sites import make_certificates, serve

JOBS = {
    "auto": {"loss": "logistic", "l1": 0.01},
    "eclk": {"loss": "logistic", "l2": 0.01, "method": "eclk"},
}


def measure(folder, files, settings):
    port = free_port()
    with ExitStack() as stack:
        relays = [stack.enter_context(Relay(port)) for _ in files]
        for number, (relay, file) in enumerate(zip(relays, files, strict=True)):
            command = ["-m", "thinwire", "join", relay.address, file, "--certs", folder / f"s{number:04}"]
            command += ["--min-level-rows", "1", "--allow-unmasked"]  # sparse columns are rare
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
            alone = thinwire.fit([no_rows(), *files], masked=result.masked, **settings)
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
