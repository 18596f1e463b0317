"""A fitted linear model: predictions, and its file."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath
from thinwire.data import Schema, Shard, check_reading, from_arrays, is_frame, list_files
from thinwire.data.matrices import product
from thinwire.data.readers.arrays import numbers_by_row
from thinwire.data.readers.openers import as_path, write_file
from thinwire.frames import lazy_for_frames
from thinwire.problem.losses import Loss, Multinomial, make_loss
from thinwire.results.model_file import from_record, to_record

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

FORMAT = 2  # format 1 differs in its schema alone


@dataclass(frozen=True)
class Model:
    """A fitted linear model, which predicts for raw rows.

    The methods take an array, a DataFrame, or the path of a file or a folder, and give one row for each row. A model
    with an offset needs the `offset`, unless that is a column, and one with site intercepts needs the `site`. Further
    keywords say how to read a file, as in `fit`: `delimiter`, `decimal`, `na_values`, `encoding` and `sheet`.
    A frame or an array of Dask or Spark gives a lazy column of that library.

    Attributes
    ----------
    coef : ndarray
        One coefficient for each of `schema.features`. With several classes, a row of them for each, as in scikit-learn.
    intercept : float or ndarray
        One for each row of `coef`.
    loss : Loss
        It turns scores into predictions.
    schema : Schema
        How a row's columns become features, and the classes.
    """

    coef: np.ndarray
    intercept: Any
    loss: Loss
    schema: Schema

    @lazy_for_frames
    def decision_function(self, X: Any, offset: Any = None, site: str | None = None, **reading: Any) -> np.ndarray:
        """x.w + b, plus any offset."""
        parts = list_files([X]) if isinstance(X, str | os.PathLike) else [X]
        return np.concatenate([self.scores(self.shard(part, offset, site, **reading)) for part in parts])

    @lazy_for_frames
    def predict(self, X: Any, offset: Any = None, site: str | None = None, **reading: Any) -> np.ndarray:
        """The user's labels for a classifier; else the expected target."""
        return self.outcomes(self.decision_function(X, offset, site, **reading))

    @lazy_for_frames
    def predict_proba(self, X: Any, offset: Any = None, site: str | None = None, **reading: Any) -> np.ndarray:
        """One column for each of `schema.classes`."""
        if not self.has_probabilities:
            raise InputError(f"the {self.loss.name} loss gives no probabilities")
        return self.probabilities(self.decision_function(X, offset, site, **reading))

    def write_predictions(
        self,
        data: AnyPath | Sequence[AnyPath],
        out: AnyPath,
        keep: Sequence[str] = (),
        probabilities: bool = False,
        site: str | None = None,
        **reading: Any,
    ) -> int:
        """Predict for files of any size, in bounded memory, and write one file with a row for each of their rows.

        Parameters
        ----------
        data
            Files, folders or URLs.
        out
            A file or a URL whose name ends in ``.parquet``, ``.csv`` or ``.tsv``.
        keep
            Columns of the data to copy, such as an ID. The column ``prediction`` follows them.
        probabilities
            Add a column ``probability_LABEL`` for each class.
        site
            With site intercepts: the rows' site, unless each file has its site's name.

        Returns
        -------
        int
            The number of rows.
        """
        from thinwire.results.predictions import write_predictions

        if is_frame(data):
            raise InputError("write_predictions takes files, folders or URLs, not a frame; for a frame, use predict")
        files = [data] if isinstance(data, str | os.PathLike) else list(data)
        return write_predictions(
            self, files, out, [keep] if isinstance(keep, str) else keep, probabilities, site, reading
        )

    def to_sklearn(self, site: str | None = None) -> "Pipeline":
        """A fitted pipeline of scikit-learn's own classes that predicts the same from raw columns.

        Parameters
        ----------
        site
            With site intercepts: the site to predict for.

        Returns
        -------
        sklearn.pipeline.Pipeline
            It takes a DataFrame, or an array if the model was fitted to arrays. skl2onnx converts it.

        Raises
        ------
        InputError
            If those classes cannot express the model, such as a formula's spline or logarithm.
        """
        from thinwire.results.export.pipeline import to_sklearn

        return to_sklearn(self, site)

    def to_sql(self, output: str = "prediction", label: Any = None, site: str | None = None) -> str:
        """An expression of standard SQL that predicts the same from a table's raw columns.

        Parameters
        ----------
        output
            ``"prediction"``, ``"probability"`` or ``"score"``, for what `predict`, `predict_proba` or
            `decision_function` gives.
        label
            The class whose probability or score is wanted. Of two, it is the positive one by default.
        site
            With site intercepts: the site to predict for.

        Returns
        -------
        str
            It is NULL for a row with a missing cell that the model cannot fill in.

        Raises
        ------
        InputError
            If SQL cannot express the model, as with a hashed column.
        """
        from thinwire.results.export.sql import to_sql

        return to_sql(self, output, label, site)

    @property
    def has_probabilities(self) -> bool:
        """Whether `predict_proba` applies."""
        return self.loss.has_probabilities

    def shard(self, X: Any, offset: Any = None, site: str | None = None, **reading: Any) -> Shard:
        """The rows of one file, frame or array, encoded as the model's features."""
        check_reading(reading)
        if isinstance(X, str | os.PathLike):
            rows = self.schema.read(X, reading=reading)
        else:
            rows = from_arrays(X, None, options=self.schema.options_for_new_rows(reading=reading))
        if offset is not None:
            rows = replace(rows, offset=numbers_by_row(offset, len(rows), "offset"))
        return self.schema.transform(rows, site)

    def scores(self, shard: Shard) -> np.ndarray:
        """`decision_function` for encoded rows."""
        scores = product(shard.X, self.coef.T) + self.intercept
        return scores if shard.offset is None else (scores.T + shard.offset).T

    def outcomes(self, scores: np.ndarray) -> np.ndarray:
        """What `predict` gives for these scores."""
        if self.schema.classes is None:
            return self.loss.mean(scores)
        return np.array(self.schema.classes)[scores.argmax(axis=1) if scores.ndim > 1 else (scores > 0).astype(np.intp)]

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """What `predict_proba` gives for these scores."""
        return self.loss.mean(scores if scores.ndim > 1 else np.column_stack([-scores, scores]))

    def save(self, path: str | os.PathLike[str], fit: dict[str, Any] | None = None) -> None:
        """Write the model as JSON, with any figures of its `fit`."""
        stored = {
            "format": FORMAT,
            "loss": self.loss.spec,
            "features": self.schema.features,
            "coef": self.coef.tolist(),
            "intercept": np.asarray(self.intercept).tolist(),
            **(fit or {}),
            "schema": to_record(self.schema),
        }
        write_file(path, json.dumps(stored, allow_nan=False).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Model":
        """Read a model file of any format, from a disk or a URL. A damaged one raises `InputError`."""
        place = as_path(path)  # a URL then prints without its secrets
        try:
            return cls.from_json(place.read_bytes(), str(place))
        except OSError as error:
            raise InputError(f"{place}: {error.strerror or error}") from error

    @classmethod
    def from_json(cls, content: str | bytes, path: str) -> "Model":
        """From the content of a model file. Errors name the `path`."""
        try:
            stored = json.loads(content)
            if stored["format"] not in (1, FORMAT):
                raise InputError(f"its format is {stored['format']!r}, and this release reads formats 1 to {FORMAT}")
            coef, intercept = np.array(stored["coef"], np.float64), np.array(stored["intercept"], np.float64)
            model = cls(coef, intercept[()], make_loss(stored["loss"]), from_record(stored["schema"]))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{path}: this is not a thinwire model file") from error
        outputs = (len(model.schema.classes or ()),) if isinstance(model.loss, Multinomial) else ()
        if (coef.shape, intercept.shape) != ((*outputs, model.schema.width), outputs) or not np.isfinite(
            coef.sum() + intercept.sum()
        ):
            raise InputError(f"{path}: the coefficients do not fit the model's columns")
        return model
