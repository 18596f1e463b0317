"""What a scikit-learn user would run in place of the command: `python benchmarks/peer_script.py [--l1 A] FILE...`.

It loads the files and, with --l1, fits l1 logistic regression. A table's target is its column `y`.
"""

import argparse

import numpy as np
from scipy import sparse
from sklearn.datasets import load_svmlight_files
from sklearn.linear_model import LogisticRegression


def load(files):
    if ".svm" in str(files[0]):
        parts = load_svmlight_files(files)
        X = sparse.vstack(parts[::2], format="csr")
        X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)
        return X, np.concatenate(parts[1::2])
    import pandas as pd

    table = pd.concat(map(pd.read_csv if ".csv" in str(files[0]) else pd.read_parquet, files))
    y = table.pop("y")
    return table.to_numpy(), y.to_numpy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("files", nargs="+")
    parser.add_argument("--l1", type=float)
    options = parser.parse_args()
    X, y = load(options.files)
    if options.l1:
        LogisticRegression(C=1 / options.l1 / len(y), l1_ratio=1, solver="liblinear", intercept_scaling=1000).fit(X, y)
