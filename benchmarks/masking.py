"""What masks cost, and how many real splits the default thresholds decline with and without them.

    python benchmarks/masking.py cost DIR [--nodes 4 8 32]     # DIR holds optima.json and its files
    python benchmarks/masking.py splits DIR                    # DIR/studies holds answers.json and its files

A split gives a model's rows to sites by the values of a real column that the model does not use, or by its quantiles.
Its sites are threads that talk TLS over loopback.
"""

import argparse
import json
import logging
import re
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import common  # noqa: F401 (finds tests/support)
import pandas as pd
from loopback import HOST, free_port

import thinwire

MOST_SITES = 16


def cost(folder, counts):
    print(f"{'case':18} {'nodes':>5} {'rounds':>9} {'ratio':>6} {'bytes a link':>19} {'ratio':>6} {'error':>8}")
    for name, case in json.loads((folder / "optima.json").read_text()).items():
        for nodes in counts:
            settings = {key: case[key] for key in ("loss", "l1", "l2")} | {"nodes": nodes}
            plain, hidden = (thinwire.fit(folder / case["file"], masked=masked, **settings) for masked in (False, True))
            assert hidden.converged and hidden.stopped_by == plain.stopped_by
            print(
                f"{name:18} {nodes:5} {plain.rounds:4} {hidden.rounds:4} {hidden.rounds / plain.rounds:6.2f} "
                f"{plain.bytes_per_link:9,} {hidden.bytes_per_link:9,} "
                f"{hidden.bytes_per_link / plain.bytes_per_link:6.2f} {hidden.objective / case['optimum'] - 1:8.0e}",
                flush=True,
            )


def real_splits(folder):
    for name, case in json.loads((folder / "studies" / "answers.json").read_text()).items():
        frame = pd.read_csv(folder / "studies" / case["file"])
        used = set(re.findall(r"\w+", json.dumps(case["settings"])))
        for column in frame.columns.difference(list(used)):
            values = frame[column]
            for count in (4, 12) if values.nunique() > MOST_SITES else (0,):
                groups = pd.qcut(values.rank(method="dense"), count, duplicates="drop") if count else values
                if groups.nunique() > 1:
                    parts = [rows for _, rows in frame.groupby(groups, observed=True)]
                    yield f"{name} by {column}", parts, case["settings"]
    hospitals = sorted((folder / "heart").glob("*.csv"))
    model = {"target": "num", "positive": (1, 2, 3, 4), "loss": "logistic", "missing": "mean"}
    yield "heart by hospital", hospitals, model


def outcome(certs, parts, settings, masked):
    """The first site's reason for declining, or nothing."""
    address, names = f"{HOST}:{free_port()}", [f"s{at:02}" for at in range(len(parts))]
    with ThreadPoolExecutor(len(parts) + 1) as pool:
        place = {"listen": address, "sites": names, "certs": certs["coordinator"]}
        served = pool.submit(thinwire.serve, masked=masked, **place, **settings)
        sites = [
            pool.submit(thinwire.join, address, rows, certs=certs[name], allow_unmasked=True)
            for name, rows in zip(names, parts, strict=True)
        ]
    errors = [error for site in sites if (error := site.exception())]
    reasons = [str(error) for error in errors if isinstance(error, thinwire.InputError)]
    if errors and not reasons:
        raise served.exception() or errors[0]
    return "".join(reasons[:1])


def splits(folder):
    counts = Counter()
    with TemporaryDirectory() as keys:
        certs = thinwire.make_certificates(keys, HOST, [f"s{at:02}" for at in range(MOST_SITES)])
        for name, parts, settings in real_splits(folder):
            plain, hidden = (outcome(certs, parts, settings, masked) for masked in (False, True))
            counts.update(splits=1, unmasked=bool(plain), masked=bool(hidden), small_sites="--min-rows" in hidden)
            verdicts = f"unmasked {'declined' if plain else 'taken':8}  masked: {hidden[:130] or 'taken'}"
            print(f"{name:36} {len(parts):2} sites  {verdicts}", flush=True)
    print(", ".join(f"{what.replace('_', ' ')} {count}" for what, count in counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["cost", "splits"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nodes", type=int, nargs="+", default=[4, 8, 32])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.getLogger("thinwire").setLevel(logging.ERROR)
    cost(options.folder, options.nodes) if options.what == "cost" else splits(options.folder)


if __name__ == "__main__":
    main()
