"""A Gaussian process over a pool of untried points, which is updated one trial at a time.

Products are written with `einsum`, which runs on the calling thread. `@` and `linalg` would wake the BLAS threads,
and those go on spinning while candidates are timed.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from disttune.search.grid import Code
from disttune.search.similarity import Matrix, Similarity
from disttune.search.stats import Floats, Mask

CAPACITY = 512
"""The most trials in a model. The cost of a proposal grows with their square."""

POOL = 4096

_NOISE = 0.01  # of one score, as a share of the variance of all
_PRIOR_CORRELATION, _PRIOR_WEIGHT = 0.7, 8  # between two buckets; it counts for this many trials that both have


class _Factor:
    """The inverse of the Cholesky factor of the covariance among some of the trials."""

    def __init__(self) -> None:
        self.rows: list[int] = []
        self._inverse = np.zeros((CAPACITY, CAPACITY), np.float32)

    @property
    def inverse(self) -> Matrix:
        return self._inverse[: len(self.rows), : len(self.rows)]

    def append(self, row: int, covariance: Matrix) -> tuple[Matrix, np.float32]:
        """Returns the factor's new row, as the part before the diagonal and the diagonal."""
        before = np.einsum("ij,j", self.inverse, covariance[row, self.rows])
        diagonal = np.sqrt(np.maximum(1 - np.square(before).sum(), 0) + np.float32(_NOISE))
        size = len(self.rows)
        self._inverse[size, :size] = np.einsum("i,ij", before, self.inverse) / -diagonal
        self._inverse[size, size] = 1 / diagonal
        self.rows.append(row)
        return before, diagonal

    def fit(self, values: Floats, covariance: Matrix) -> Matrix:
        """A weight for each trial, so that the covariances add up to `values` less their mean.

        `values` is NaN for the trials to leave out, and a trial that has been in stays in.
        """
        is_new: Mask = ~np.isnan(values)
        is_new[self.rows] = False
        for row in np.flatnonzero(is_new).tolist():
            self.append(row, covariance)
        weights = np.zeros(len(values), np.float32)
        if self.rows:
            centered = (values[self.rows] - values[self.rows].mean()).astype(np.float32)
            weights[self.rows] = np.einsum("i,ij", np.einsum("ij,j", self.inverse, centered), self.inverse)
        return weights


class Model:
    """Predicts each bucket's score, with one uncertainty for all buckets.

    The uncertainty depends only on which points are trials, and not on their scores. So it shrinks around a point as
    soon as that is proposed, which keeps the next proposals away from those that are still out.
    """

    def __init__(self, similarity: Similarity, width: int) -> None:
        self._similarity, self._width = similarity, width
        self.trials: dict[Code, int] = {}  # with the row of each
        self._features = self._features_of([(0,) * width] * CAPACITY)
        self._covariance = np.zeros((CAPACITY, CAPACITY), np.float32)
        self._of_all, self._of_scored = _Factor(), _Factor()
        self._of_bucket: defaultdict[int, _Factor] = defaultdict(_Factor)  # only for those with gaps

        self.pool: dict[Code, int] = {}  # with the column of each
        self._occupants: list[Code] = [()] * POOL
        self._is_free = np.ones(POOL, bool)
        self._pool_features = self._features_of([(0,) * width] * POOL)
        self._cross = np.zeros((CAPACITY, POOL), np.float32)  # the covariance of the trials with the pool
        self._whitened = np.zeros((CAPACITY, POOL), np.float32)  # the same, times the inverse factor
        self._variance = np.ones(POOL, np.float32)

    def add_trial(self, code: Code) -> None:
        self.discard(code)
        row = self.trials[code] = len(self.trials)
        features = self._features[:, row : row + 1] = self._features_of([code])
        covariance = self._similarity.between(features, self._features[:, : row + 1])[0]
        self._covariance[row, : row + 1] = self._covariance[: row + 1, row] = covariance
        before, diagonal = self._of_all.append(row, self._covariance)
        if self.pool:
            self._cross[row] = self._similarity.between(features, self._pool_features)[0]
            self._whitened[row] = (self._cross[row] - np.einsum("i,ij", before, self._whitened[:row])) / diagonal
            self._variance -= np.square(self._whitened[row])

    def discard(self, code: Code) -> None:
        if code in self.pool:
            self._is_free[self.pool.pop(code)] = True

    def add_to_pool(self, codes: Sequence[Code], worth: Matrix | None = None) -> None:
        """Where there is no room, they replace the points of least `worth`."""
        columns = np.argsort(np.where(self._is_free, -np.inf, 0 if worth is None else worth), kind="stable")
        columns, count = columns[: len(codes)], len(self.trials)
        for column in columns[~self._is_free[columns]].tolist():
            del self.pool[self._occupants[column]]
        for code, column in zip(codes, columns.tolist(), strict=True):
            self.pool[code], self._occupants[column] = column, code
        self._is_free[columns] = False
        features = self._pool_features[:, columns] = self._features_of(codes)
        cross = self._cross[:count, columns] = self._similarity.between(self._features[:, :count], features)
        whitened = self._whitened[:count, columns] = np.einsum("ij,jk", self._of_all.inverse, cross)
        self._variance[columns] = 1 - np.square(whitened).sum(axis=0)

    def weights(self, scores: Floats, bucket: int) -> Matrix:
        """A weight for each trial, from which `mean` predicts one row of `scores[bucket, trial]`.

        Their unit is the spread that the model expects far from all trials, which is also that of the uncertainty.
        """
        own, is_scored = scores[bucket], ~np.isnan(scores).all(axis=0)
        covariance = self._covariance[: len(own), : len(own)]
        if np.isnan(own[is_scored]).any():
            # What all buckets have seen is the starting point, and this bucket's own scores correct it.
            weights = self._of_scored.fit(_shared_scores(scores, own), covariance)
            weights += self._of_bucket[bucket].fit(own - np.einsum("ij,j", covariance, weights), covariance)
        else:
            weights = self._of_scored.fit(own, covariance)
        fitted = np.einsum("ij,j", covariance, weights) + _NOISE * weights
        variance = float((weights * fitted).sum()) / max(is_scored.sum(), 1)
        return weights / np.float32(np.sqrt(max(variance, 1e-12)))

    def mean(self, weights: Matrix) -> Matrix:
        """For each column of the pool."""
        return np.einsum("i,ij", weights, self._cross[: len(weights)])

    def upper_bound(self, mean: Matrix, deviations: float, *, far: bool = False) -> Matrix:
        """With `far`, only for the half of the pool about which the trials say least."""
        bound: Matrix = (mean + deviations * np.sqrt(np.maximum(self._variance, 0))).astype(np.float32)
        bound[self._is_free] = -np.inf
        if far:
            bound[self._variance < np.median(self._variance[~self._is_free])] = -np.inf
        return bound

    def highest(self, bound: Matrix) -> Code:
        return self._occupants[bound.argmax()]

    def _features_of(self, codes: Sequence[Code]) -> Matrix:
        return self._similarity.features(np.array(codes, np.int32).reshape(len(codes), self._width))


def _shared_scores(scores: Floats, own: Floats) -> Floats:
    """What the buckets say of each trial, or NaN. Each counts by how well it has agreed with the `own` scores."""
    correlations = np.array([_correlation(own, other) for other in scores])[:, None]
    say = np.where(np.isnan(scores), 0, np.square(correlations) + 1e-6)
    total = say.sum(axis=0)
    return (say * correlations * np.nan_to_num(scores - np.nanmean(scores))).sum(axis=0) / np.where(
        total, total, np.nan
    )


def _correlation(first: Floats, second: Floats) -> float:
    both = ~np.isnan(first + second)
    if not (count := int(both.sum())):
        return _PRIOR_CORRELATION
    first, second = first[both] - first[both].mean(), second[both] - second[both].mean()
    if not (spread := np.sqrt(np.square(first).sum() * np.square(second).sum())):
        return _PRIOR_CORRELATION
    seen = float((first * second).sum() / spread)
    return max((count * seen + _PRIOR_WEIGHT * _PRIOR_CORRELATION) / (count + _PRIOR_WEIGHT), 0)
