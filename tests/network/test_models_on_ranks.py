"""Under MPI, the models that have inference of their own equal those of one process."""

import json

import pandas as pd
import pytest

import thinwire


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "formula"),
    [("cox", "Surv(exp(y), r > -1) ~ p + q + cluster(family)"), ("negative-binomial", "visits ~ p + q")],
)
def test_the_command_gives_the_same_figures(mpich, files, loss, formula):
    for file in files:
        rows = pd.read_csv(file)
        rows.assign(family=rows.index // 2, visits=(rows.y**2).round()).to_csv(file, index=False)
    done = mpich.run(3, "-m", "thinwire", "fit", *files, "--loss", loss, "--formula", formula, "--inference", "--json")
    assert done.returncode == 0, done.stderr
    alone = thinwire.fit(files, loss=loss, formula=formula, inference=True)
    assert json.loads(done.stdout) | {"seconds": 0} == json.loads(json.dumps(alone.to_json() | {"seconds": 0}))
