"""The time of Cox regression on 100,000 rows, beside lifelines and R's coxph.

    python benchmarks/cox.py [RSCRIPT]

Each program starts from a data frame in memory, stratifies by site, and gives standard errors. thinwire and coxph also
give the concordance, and thinwire the test of proportional hazards. Times are the least processor time of some runs.
"""

import subprocess
import sys
import tempfile
from functools import partial

import numpy as np
import pandas as pd
from common import least_times
from lifelines import CoxPHFitter

import thinwire

ROWS, REPEATS = 100_000, 3
CASES = {  # columns, sites, whether times are whole days, delayed entry, robust errors
    "5 columns, 4 sites, days": (5, 4, True, False, False),
    "20 columns, 4 sites, days": (20, 4, True, False, False),
    "20 columns, 1 site, no ties": (20, 1, False, False, False),
    "50 columns, 10 sites, no ties": (50, 10, False, False, False),
    "10 columns, 4 sites, delayed entry": (10, 4, True, True, False),
    "10 columns, 4 sites, robust errors": (10, 4, True, False, True),
}
R = """
library(survival); given <- commandArgs(TRUE); d <- read.csv(given[1]); f <- as.formula(given[2])
seconds <- replicate({repeats}, sum(system.time(fit <<- coxph(f, d, robust = given[3] == "True"))[1:2]))
cat(min(seconds), format(coef(fit), digits = 15))
"""


def make_rows(width, sites, in_days, enters_late):
    rng = np.random.default_rng(width)
    X, site = rng.normal(size=(ROWS, width)) + 0.5 * rng.normal(size=(ROWS, 1)), rng.integers(sites, size=ROWS)
    X[:, ::2] = X[:, ::2] > 0.5
    hazards = np.exp(X @ rng.normal(size=width) / width**0.5 + site / 5)
    event, censored = rng.exponential(1000 / hazards), rng.uniform(0, 3000, ROWS)
    entry, stay = rng.integers(1000, size=ROWS) * enters_late, np.minimum(event, censored)
    frame = pd.DataFrame(X).add_prefix("x").assign(site=site, entry=entry, dead=1 * (event < censored))
    return frame.assign(time=entry + (np.ceil(stay) if in_days else stay))


def compare(rscript, width, sites, in_days, enters_late, robust):
    frame, columns = make_rows(width, sites, in_days, enters_late), [f"x{at}" for at in range(width)]
    formula = f"Surv({'entry, ' * enters_late}time, dead) ~ {' + '.join(columns)}"
    nodes, errors = [rows for _, rows in frame.groupby("site")], "robust" if robust else True
    result = (ours := partial(thinwire.fit, nodes, formula=formula, loss="cox", inference=errors))()
    (own,) = least_times([ours], REPEATS)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(f"{folder}/rows.csv", index=False)
        with open(f"{folder}/fit.R", "w") as script:
            script.write(R.format(repeats=REPEATS))
        arguments = [f"{folder}/fit.R", f"{folder}/rows.csv", f"{formula} + strata(site)", str(robust)]
        coxph, *coef = map(float, subprocess.check_output([rscript, *arguments]).split())
    assert (np.abs(result.coef - coef) < 0.01 * result.inference.standard_error).all()
    lifelines = np.nan
    if not (robust or enters_late):  # it is timed on the plain cases alone
        used = frame[[*columns, "time", "dead", "site"]]
        lifelines = least_times([lambda: CoxPHFitter().fit(used, "time", "dead", strata=["site"])], 1)[0]
    return f"{result.rounds:7}{own:10.2f}{coxph:7.2f}{lifelines:11.2f}{own / coxph:9.2f}{own / lifelines:13.2f}"


if __name__ == "__main__":
    print(f"{'':36} rounds  thinwire  coxph  lifelines  / coxph  / lifelines")
    for name, case in CASES.items():
        print(f"{name:36}{compare(sys.argv[1] if sys.argv[1:] else 'Rscript', *case)}", flush=True)
