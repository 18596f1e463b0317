"""Prints the result of every method as JSON: `[mpiexec -n 2] python every_method.py FILE`."""

import json
import sys
import warnings

import thinwire
from thinwire.methods import METHODS
from thinwire.runtime.backends import make_backend


def results(file):
    problem = {"loss": "logistic", "l1": 0.02, "l2": 0.02, "nodes": 5, "max_rounds": 300, "seed": 3}
    with warnings.catch_warnings(action="ignore", category=thinwire.NotConvergedWarning):
        fits = {name: thinwire.fit([file], method=name, **problem) for name in METHODS}
        fits["centred"] = thinwire.fit([file], method="eclk", intercept=False, **problem)
    return {name: [fit.coef.tolist(), fit.rounds, fit.bytes_total, fit.history] for name, fit in fits.items()}


if __name__ == "__main__":
    found = results(sys.argv[1])
    if make_backend().rank == 0:
        print(json.dumps(found))
