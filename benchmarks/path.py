"""The bytes of a whole path, against those of one cold fit at its weakest penalty.

    python benchmarks/path.py DATA_FOLDER [CASE ...]

Every fit is certified at the default tolerance, with the default method, on 4 shuffled nodes.
"""

import sys
from pathlib import Path

import thinwire
from thinwire._utils.text import byte_size

LOGISTIC = {"loss": "logistic"}
CASES = {  # name: the file, the model and the path
    "a1a": ("a1a.svm.gz", LOGISTIC, {}),
    "a9a": ("a9a.svm.gz", LOGISTIC, {}),
    "a9a-ridge": ("a9a.svm.gz", LOGISTIC, {"l1_ratio": 0.0}),
    "a9a-elastic": ("a9a.svm.gz", LOGISTIC, {"l1_ratio": 0.5}),
    "w8a": ("w8a.svm.gz", LOGISTIC, {}),
    "mushrooms": ("mushrooms.svm.gz", LOGISTIC, {}),
    "madelon": ("madelon.svm.gz", LOGISTIC, {}),
    "colon-cancer": ("colon-cancer.svm.gz", LOGISTIC, {}),
    "imdb": ("imdb_tfidf.svm.gz", LOGISTIC, {}),
    "abalone": ("abalone.csv", {"target": "rings", "standardize": True}, {}),
    "randhie": ("randhie.csv", {"target": "mdvis", "loss": "poisson", "standardize": True}, {}),
}


def main(folder: str, *names: str) -> None:
    print("| case | columns | cold fit: rounds, bytes | path | its bytes over those | prefer='bytes' | certified |")
    print("|---|---|---|---|---|---|---|")
    for name in names or CASES:
        file, model, shape = CASES[name]
        path = thinwire.path(Path(folder, file), nodes=4, **model, **shape)
        l1 = path.alpha * shape.get("l1_ratio", 1.0)
        cold = thinwire.fit(Path(folder, file), nodes=4, l1=l1, l2=path.alpha - l1, **model)
        cells = [name, f"{len(path.features):,}"]
        cells += [f"{fit.rounds:,}, {byte_size(fit.bytes_per_link)}" for fit in (cold, path)]
        cells += [f"{path.bytes_per_link / cold.bytes_per_link:.2f}"]
        in_turn = thinwire.path(Path(folder, file), nodes=4, prefer="bytes", **model, **shape)
        cells += [f"{in_turn.rounds:,}, {byte_size(in_turn.bytes_per_link)}"]
        cells += [f"{sum(step['converged'] for step in path.steps)} of {len(path.steps)}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
