"""`thinwire path` and `thinwire evaluate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from thinwire.cli.fit import Checkpoint
from thinwire.cli.options import AsJson, Files, Out, Site, with_settings, words
from thinwire.errors import InputError

if TYPE_CHECKING:
    from thinwire.analysis import PathResult

LEFT_OUT = ("l1", "l2", "group_l1", "l1_ball", "l2_ball", "simplex", "inference", "robust", "confidence")
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Draw the coefficient path and the validation curve.")]
_METRICS = "What --cv scores: loss; mse, rmse, mae or r2; accuracy, balanced_accuracy, auc or brier."


def path_options(
    cv: Annotated[str | None, Option(metavar="FOLDS|sites", help="Choose by cross-validation.")] = None,
    metric: Annotated[str, Option(metavar="NAME", help=_METRICS)] = "loss",
    rule: Annotated[str, Option(metavar="best|1se", help="1se prefers a stronger penalty that is as good.")] = "best",
    alphas: Annotated[str, Option(metavar="COUNT|ALPHA,...", help="How many strengths to try, or which.")] = "50",
    eps: Annotated[float | None, Option(help="The smallest automatic strength over the largest.")] = None,
    l1_ratio: Annotated[float, Option(help="1 is the lasso, 0 is ridge; between lies the elastic net.")] = 1.0,
    group: Annotated[bool, Option("--group", help="Use the group lasso in place of |w|_1.")] = False,
) -> dict[str, Any]:
    """The options as keywords for `PathSettings`."""
    keywords = dict(locals())
    try:
        keywords["alphas"] = int(alphas) if alphas.strip().isdecimal() else [float(word) for word in words([alphas])]
    except ValueError:
        raise InputError(f"--alphas is a count, or strengths separated by commas, not {alphas!r}") from None
    return keywords | {"cv": int(cv) if cv and len(cv) < 100 and cv.isdecimal() else cv}


@with_settings(*LEFT_OUT, more=path_options)
def path(
    files: Files,
    keywords: dict[str, Any],
    plot: Plot = None,
    checkpoint: Checkpoint = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Fit at many strengths of the penalty, and choose one by cross-validation."""
    from thinwire.analysis import PathSettings, fit_path
    from thinwire.cli.progress import live_progress
    from thinwire.job import open_job
    from thinwire.network import mpi

    speaks = mpi.is_first_rank()
    with mpi.abort_if_launched():
        settings, plan = PathSettings.split(keywords)
        if speaks:
            check_outputs(out, plot, files)
    with live_progress(speaks) as callback, open_job(files, settings, checkpoint=checkpoint, interruptible=True) as job:
        result = fit_path(job, plan, callback)
    if speaks:
        conclude_path(result, out, as_json, plot)


def check_outputs(out: Path | None, plot: Path | None, inputs: list[Path]) -> None:
    """Fail before the path is fitted, not after."""
    from thinwire.analysis.plots import image_format
    from thinwire.storage import check_writable

    for output in filter(None, (out, plot)):
        check_writable(output, inputs)
    if plot:
        image_format(plot)
        if out and out.resolve() == plot.resolve():
            raise InputError("--out and --plot name the same file")


def conclude_path(result: "PathResult", out: Path | None, as_json: bool, plot: Path | None = None) -> None:
    """Draw, save and print the result, and end with status 3 if any fit on the path did not converge."""
    from thinwire.cli.report import conclude, path_table

    try:
        conclude(result, out, as_json, "" if as_json else path_table(result))
    finally:
        if plot:
            result.plot(plot)


def evaluate(
    model: Annotated[Path, Argument(metavar="MODEL.json", help="A model saved by --out.")],
    files: Files,
    site: Site = None,
    as_json: AsJson = False,
) -> None:
    """Measure a saved model on each file's rows, and on all."""
    import json

    from thinwire.analysis import api
    from thinwire.cli.progress import live_progress
    from thinwire.cli.report import metrics_table
    from thinwire.network import mpi
    from thinwire.result import jsonable

    speaks = mpi.is_first_rank()
    with live_progress(speaks):
        metrics = api.evaluate(model, files, site=site)
    if speaks:
        print(json.dumps(jsonable(metrics)) if as_json else metrics_table(metrics))
