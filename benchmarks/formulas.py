"""From a pandas frame to a formula's matrix, over the processor time of formulaic: `python benchmarks/formulas.py`."""

from functools import partial

import formulaic
from common import encoded, least_times, people, print_row

FORMULAS = (
    "visits ~ x0 + x1 + arm + sex",
    "visits ~ arm * sex * x0 + I(x0**2) + np.log(cost)",
    "visits ~ bs(x0, df=6) * sex + scale(cost)",
    "visits ~ town * sex + x0",
)

if __name__ == "__main__":
    frames = [people(count, levels=500) for count in (1_000, 200_000)]
    print_row("formula", *(f"{len(frame):,} rows" for frame in frames), is_header=True)
    for formula in FORMULAS:
        ours = partial(encoded, formula=formula, reference_levels=True)
        theirs = partial(formulaic.model_matrix, formula, output="sparse" if "town" in formula else "numpy")
        times = [least_times([partial(ours, frame), partial(theirs, frame)]) for frame in frames]
        print_row(f"`{formula}`", *(f"{own / peer:.2f} ({1000 * own:.0f} ms)" for own, peer in times))
