"""Time a small model between network namespaces with a real delay. As root: `benchmarks/delayed_link.py FILE TARGET`.

Three sites, each in a namespace of its own, hold uneven parts of the file's rows, sorted by its second column. The
coordinator has none. Each link passes through VDE's wirefilter, so TCP itself meets the delay. The clock runs from the
last site's arrival to the standard errors. It needs iproute2, ping, vde-switch and vde-wirefilter.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import thinwire
from thinwire._utils.text import byte_size
from thinwire.sites import make_certificates

SITES, CUTS, PORT, REPEATS = ["a", "b", "c"], [0.15, 0.45], 7070, 4
RUNS = {"Newton, the default": {}, 'quasi-Newton, prefer="bytes"': {"prefer": "bytes"}}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def address(site, end):
    """Of the coordinator's end, 1, or the site's, 2. It exists only inside these namespaces."""
    return f"10.77.{SITES.index(site)}.{end}"


def play(role, folder, settings):
    """One process's part in every run. The first of each kind loads the kernels."""
    for name, own in RUNS.items():
        if role in SITES:
            for _ in range(REPEATS):
                thinwire.join(f"{address(role, 1)}:{PORT}", folder / f"{role}.parquet", certs=folder / role)
                time.sleep(1)  # until the next run listens
            continue
        place = {"listen": f"0.0.0.0:{PORT}", "sites": SITES, "certs": folder / role}
        best = min((thinwire.serve(**place, **settings, **own) for _ in range(REPEATS)), key=lambda run: run.seconds)
        assert best.converged
        print(f"{name}: {best.seconds:.2f} s, {best.rounds} rounds, {byte_size(best.bytes_per_link)}", flush=True)


def start(stack, space, *command, **how):
    process = stack.enter_context(subprocess.Popen(["ip", "netns", "exec", space, *map(str, command)], **how))
    stack.callback(process.kill)
    return process


def ip(space, words):
    subprocess.run(["ip", "-n", space, *words.split()], check=True)


def connect(stack, spaces, site, folder, options):
    """A pair of tap devices with the filter between them, of which the far one moves to the site."""
    hub, near, far, socket = spaces["coordinator"], f"near-{site}", f"far-{site}", folder / f"switch-{site}"
    for tap in (near, far):
        ip(hub, f"tuntap add {tap} mode tap")
    start(stack, hub, "vde_switch", "--hub", "--tap", near, "--sock", socket, stdin=subprocess.PIPE, **QUIET)
    time.sleep(1)
    link = "-d", options.round_trip_ms / 2, "-b", int(options.megabits * 1e6 / 8)
    start(stack, hub, "wirefilter", "-v", f"{socket}:tap://{far}", *link, stdin=subprocess.PIPE, **QUIET)
    time.sleep(1)
    ip(hub, f"link set {far} netns {spaces[site]}")
    for space, tap, end in ((hub, near, 1), (spaces[site], far, 2)):
        ip(space, f"address add {address(site, end)}/24 dev {tap}")
        ip(space, f"link set {tap} up")
    ping = start(stack, spaces[site], "ping", "-c", 4, "-i", 0.2, address(site, 1), stdout=subprocess.PIPE, text=True)
    print(f"site {site}: the shortest round trip is {re.search(r'= ([0-9.]+)/', ping.communicate()[0])[1]} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("target")
    parser.add_argument("--loss", default="poisson")
    parser.add_argument("--round-trip-ms", type=float, default=50)
    parser.add_argument("--megabits", type=float, default=10)
    options = parser.parse_args()
    settings = json.dumps({"target": options.target, "loss": options.loss, "inference": True})
    rows = pd.read_csv(options.file)
    order = np.argsort(rows.iloc[:, 1].to_numpy(), kind="stable")
    with TemporaryDirectory() as name, ExitStack() as stack:
        folder, spaces = Path(name), {role: f"thinwire-{os.getpid()}-{role}" for role in ["coordinator", *SITES]}
        make_certificates(folder, [address(site, 1) for site in SITES], SITES)
        for space in spaces.values():
            subprocess.run(["ip", "netns", "add", space], check=True)
            stack.callback(subprocess.run, ["ip", "netns", "delete", space])
            ip(space, "link set lo up")
        for site, part in zip(SITES, np.split(order, [int(cut * len(rows)) for cut in CUTS]), strict=True):
            rows.iloc[part].to_parquet(folder / f"{site}.parquet", index=False)
            connect(stack, spaces, site, folder, options)
        program = sys.executable, __file__, "--play"
        for process in [start(stack, space, *program, role, folder, settings) for role, space in spaces.items()]:
            assert process.wait(timeout=600) == 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["--play"]:
        play(sys.argv[2], Path(sys.argv[3]), json.loads(sys.argv[4]))
    else:
        main()
