"""Losses that compare the rows of a batch with each other, as sentence-transformers has them."""

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.retrieval.rows import POSITIVE, QUERY, askers, identities

_LEFT_OUT = -1e9


def in_batch_negatives(vectors: Tensor, batch: Examples, scale: float) -> Tensor:
    """InfoNCE, or multiple negatives ranking: a positive against all of the batch's documents.

    It is summed over the rows, and the positives of a row share its weight.
    """
    roles, counts = batch["roles"], batch.sequence_counts
    positives, documents = np.flatnonzero(roles == POSITIVE), np.flatnonzero(roles != QUERY)
    if not len(positives):  # Only texts of a corpus.
        return 0 * vectors.sum()
    rows = np.repeat(np.arange(len(batch)), counts)[positives]
    queries = _take(vectors, (np.cumsum(counts) - counts)[rows]) * scale
    logits = paddle.matmul(queries, _take(vectors, documents), transpose_y=True)
    left_out = _is_no_negative(batch, positives, documents) & (documents != positives[:, None])
    logits = logits + paddle.to_tensor(left_out * np.float32(_LEFT_OUT))
    targets = paddle.to_tensor(np.searchsorted(documents, positives)[:, None])
    losses = -paddle.take_along_axis(paddle.nn.functional.log_softmax(logits), targets, axis=1)
    return (losses[:, 0] * paddle.to_tensor(1 / np.bincount(rows)[rows], "float32")).sum()


def cosent(vectors: Tensor, batch: Examples, scale: float) -> Tensor:
    """CoSENT: one loss for the batch, which grows with each two pairs in the wrong order."""
    first, second = vectors.reshape([len(batch), -1]).chunk(2, axis=1)
    similar, scores = (first * second).sum(axis=1) * scale, batch["score"]
    left_out = paddle.to_tensor((scores[:, None] >= scores) * np.float32(_LEFT_OUT))
    leads = (similar.unsqueeze(1) - similar.unsqueeze(0) + left_out).flatten()
    return paddle.logsumexp(paddle.concat([paddle.zeros([1]), leads]))


def _is_no_negative(batch: Examples, positives: np.ndarray, documents: np.ndarray) -> np.ndarray:
    """For each positive and document: is that a copy of its query, or a positive of such a copy?"""
    known, texts = np.unique(identities(batch), return_inverse=True)
    _, queries = np.unique(asked := askers(batch)[positives], return_inverse=True)
    answers = np.zeros((queries.max() + 1, len(known)), bool)
    answers[queries, texts[positives]] = answers[queries, np.searchsorted(known, asked)] = True
    return answers[queries][:, texts[documents]]


def _take(vectors: Tensor, places: np.ndarray) -> Tensor:
    return paddle.gather(vectors, paddle.to_tensor(places))
