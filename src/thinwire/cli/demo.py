"""`thinwire demo`."""

import typer


def demo() -> None:
    """Fit real, bundled data on four nodes, with the default method and the three papers'."""
    from sklearn.datasets import load_breast_cancer

    import thinwire
    from thinwire._utils.text import byte_size
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import NOT_CONVERGED, table

    data = load_breast_cancer()
    print("Wisconsin breast cancer data (Wolberg, Street and Mangasarian): 569 tumours, 30 measurements.")
    print("Logistic regression with l1 = l2 = 0.01 on standardised columns, with the rows split over 4 nodes.\n")
    settings = {"loss": "logistic", "l1": 0.01, "l2": 0.01, "standardize": True, "nodes": 4, "engine": "local"}
    with live_progress():
        methods = ("auto", "econtrol-da", "eclk", "ds-admm")
        results = [thinwire.fit([(data.data, data.target)], method=method, **settings) for method in methods]  # type: ignore[arg-type]
    rows = [("method", "objective", "proven within", "rounds", "bytes per link")]
    for result in results:
        figures = f"{result.objective:.7f}", f"{result.gap:.0e}", f"{result.rounds:,}", byte_size(result.bytes_per_link)
        rows.append((result.method, *figures))
    best = results[0]
    accuracy, used = (best.predict(data.data) == data.target).mean(), (best.coef != 0).sum()
    print(f"{table(rows)}\n\nThe model uses {used} measurements and labels {accuracy:.1%} of these tumours correctly.")
    print("Next: thinwire fit --help")
    if not all(result.converged for result in results):
        raise typer.Exit(NOT_CONVERGED)
