"""Scores, from predictions and true labels."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from wenxin_appzoo.evaluation.intervals import Estimate, Estimates, macro_average, mean, proportion

Matches = Iterable[Iterable[tuple[Any, ...]]]  # For each row, things whose first item is a kind.
_HIGHER = "acc precision recall f1 micro_f1 auc acc_at_best_threshold ordered reward_margin"
_LOWER = "loss perplexity cross_entropy teacher_loss marks_loss links_loss preference_loss sft_loss"
_FEWEST_IN_A_CLASS = 10  # As a harmonic mean, which the smallest classes decide.
# Of what the built-in Models report.
GREATER_IS_BETTER = dict.fromkeys(_HIGHER.split(), True) | dict.fromkeys(_LOWER.split(), False)
GREATER_IS_BETTER |= {"errors": False, "rank_error": False}  # Of single rows.


def guess_greater_is_better(metric: str) -> bool:
    """For a metric whose direction nothing declares."""
    return not metric.endswith(("loss", "perplexity"))


def perplexity_of(loss: float) -> float:
    return float(np.exp(min(loss, 80)))


def perplexity_estimates(losses: np.ndarray, counts: np.ndarray) -> Estimates:
    """From each row's summed loss, and its number of predicted tokens."""
    loss = mean(losses, counts, positive=True)
    return {"loss": loss, "perplexity": Estimate(*map(perplexity_of, loss)) if loss else None}


def classification_metrics(
    predicted: np.ndarray, true: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    """Macro averages are over the classes that occur in either array, as in scikit-learn."""
    if not len(true):
        return {}
    counts = [
        np.bincount(i, minlength=len(names)) for i in (true[predicted == true], predicted, true)
    ]
    accuracy = float((predicted == true).mean())
    return {"acc": accuracy, **_macro(*counts), "per_class": _per_class(names, *counts)}


def multi_label_metrics(
    chosen: np.ndarray, marked: np.ndarray, names: Sequence[str]
) -> dict[str, Any]:
    """From `[rows, classes]` flags. `acc` is the share of rows that are right in every class."""
    if not len(marked):
        return {}
    counts = [flags.sum(axis=0) for flags in (chosen & marked, chosen, marked)]
    return {
        "acc": float((chosen == marked).all(axis=1).mean()),
        **_macro(*counts),
        "micro_f1": _micro(*counts)["f1"],
        "per_class": _per_class(names, *counts),
    }


def count_matches(found: Matches, stated: Matches, kinds: Sequence[Any]) -> dict[str, np.ndarray]:
    """How many are right, found and stated: `matches[1, 3, kinds]` and `row_matches[rows, 3]`."""
    counts, column = np.zeros((1, 3, len(kinds)), np.int64), {k: i for i, k in enumerate(kinds)}
    pairs = zip(map(set, found), map(set, stated), strict=True)
    rows = [(ours & theirs, ours, theirs) for ours, theirs in pairs]
    for row in rows:
        for line, things in enumerate(row):
            for thing in things:
                counts[0, line, column[thing[0]]] += 1
    return {"matches": counts, "row_matches": np.array([list(map(len, row)) for row in rows])}


def match_metrics(counts: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    """Over all entities or triples at once, from the `matches` of `count_matches`."""
    totals = counts.sum(axis=0)
    return {**_micro(*totals), "per_class": _per_class(names, *totals)}


def classification_estimates(predicted: np.ndarray, true: np.ndarray) -> Estimates:
    # A wrong row counts for two classes: the one that it has, and the one that it was given.
    wrong = np.flatnonzero(predicted != true)
    row, kind = np.r_[np.arange(len(true)), wrong], np.r_[true, predicted[wrong]]
    macro = _macro_estimates(row, kind, predicted[row] == kind, true[row] == kind)
    return {"acc": proportion(predicted == true), **macro}


def multi_label_estimates(chosen: np.ndarray, marked: np.ndarray) -> Estimates:
    flags, (row, kind) = (chosen & marked, chosen, marked), np.nonzero(chosen | marked)
    return {
        "acc": proportion((chosen == marked).all(axis=1)),
        **_macro_estimates(row, kind, chosen[row, kind], marked[row, kind]),
        "micro_f1": match_estimates(*(it.sum(axis=1) for it in flags))["f1"],
    }


def match_estimates(*counts: np.ndarray) -> Estimates:
    """From how many each row has right, found and stated."""
    return {name: proportion(*parts) for name, parts in _fractions(*counts).items()}


def match_errors(right: np.ndarray, found: np.ndarray, stated: np.ndarray) -> dict[str, np.ndarray]:
    """Those missed or made up. A row's own F1 is 0 if it states none, whatever is found."""
    return {"errors": found + stated - 2 * right}


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive row outscores a negative one; 0.5 if either kind is absent."""
    above, below = scores[positive], np.sort(scores[~positive])
    if not (len(above) and len(below)):
        return 0.5
    beaten = sum(np.searchsorted(below, above, side).sum() for side in ("left", "right")) / 2
    return float(beaten / len(above) / len(below))


def best_threshold(scores: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    """The cut in 0 to 1 that calls the most rows rightly, and their share."""
    levels = np.unique(np.concatenate([[0.0, 1.0], scores.clip(0, 1)]))
    cuts = (levels[1:] + levels[:-1]) / 2
    missed, rejected = (np.searchsorted(np.sort(scores[p]), cuts) for p in (positive, ~positive))
    right = positive.sum() - missed + rejected
    return float(cuts[right.argmax()]), float(right.max() / len(scores))


def _fractions(
    right: np.ndarray, found: np.ndarray, stated: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {
        "precision": (right, found),
        "recall": (right, stated),
        "f1": (2 * right, found + stated),
    }


def _scores(*counts: np.ndarray) -> dict[str, np.ndarray]:
    return {name: part / np.maximum(of, 1) for name, (part, of) in _fractions(*counts).items()}


def _macro_estimates(
    row: np.ndarray, kind: np.ndarray, found: np.ndarray, stated: np.ndarray
) -> Estimates:
    """None for small classes: other rows would then hold other classes, and score quite apart."""
    support = np.bincount(kind, stated)[np.bincount(kind) > 0]
    fractions = _fractions(*(it.astype(int) for it in (found & stated, found, stated)))
    if len(support) < 2 or 1 / np.mean(1 / support.clip(1)) < _FEWEST_IN_A_CLASS:
        return dict.fromkeys(fractions)
    return {name: macro_average(row, kind, *it, len(support)) for name, it in fractions.items()}


def _micro(*counts: np.ndarray) -> dict[str, float]:
    return {name: float(score) for name, score in _scores(*map(np.sum, counts)).items()}


def _macro(right: np.ndarray, found: np.ndarray, stated: np.ndarray) -> dict[str, float]:
    occurring = max(np.count_nonzero(found + stated), 1)
    return {name: float(s.sum() / occurring) for name, s in _scores(right, found, stated).items()}


def _per_class(names: Sequence[str], *counts: np.ndarray) -> dict[str, dict[str, float]]:
    columns = {**_scores(*counts), "support": counts[-1]}
    return {
        name: {score: values[i].item() for score, values in columns.items()}
        for i, name in enumerate(names)
    }
