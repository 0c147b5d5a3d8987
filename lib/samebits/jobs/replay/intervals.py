"""Error bars from resampling whole clusters, because anchors of one text are far from independent."""

from __future__ import annotations

import numpy as np

from samebits.core.bits.seeded import Seeded

DRAWS = 2000
_PICKS_AT_ONCE = 1 << 18


def estimates(sums: np.ndarray, weights: np.ndarray, clusters: np.ndarray) -> list[dict[str, float | None]]:
    """Returns each figure's mean and 95% interval, from sums [n, figures], weights [n] and clusters [n].

    One cluster gives no interval.
    """
    names, member = np.unique(clusters, return_inverse=True)
    totals = np.zeros((len(names), sums.shape[1] + 1))
    np.add.at(totals, member, np.column_stack([sums, weights]))
    means = (totals[:, :-1].sum(axis=0) / totals[:, -1].sum()).tolist()
    if len(names) < 2:
        return [{"mean": mean, "low": None, "high": None} for mean in means]
    bits, step = Seeded("bootstrap"), max(1, _PICKS_AT_ONCE // len(names))
    picks = (bits.integers(0, len(names) - 1, (min(step, DRAWS - done), len(names))) for done in range(0, DRAWS, step))
    drawn = np.concatenate([totals[some.numpy()].sum(axis=1) for some in picks])
    lows, highs = np.quantile(drawn[:, :-1] / drawn[:, -1:], [0.025, 0.975], axis=0).tolist()
    return [{"mean": mean, "low": low, "high": high} for mean, low, high in zip(means, lows, highs, strict=True)]
