"""Each tensor rank's piece of a tensor. Here, as in Megatron, a matrix is [out, in]."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from wenxin_appzoo.checkpoints.formats.rows import LazyRows, Rows, chunks_of
from wenxin_appzoo.networks.decoder import EMBEDDING, HEAD, DecoderNetwork
from wenxin_appzoo.networks.params import INPUTS


@dataclass(frozen=True)
class Splitting:
    config: DecoderNetwork
    ranks: int
    padded_vocab_size: int
    interleaved_rope: bool  # In Megatron, which need not pair channels as the model's family does.

    def is_copied(self, name: str) -> bool:
        return self.config.params[name].split is None

    def piece_shape(self, name: str) -> tuple[float, ...]:
        """With a fraction in it if the ranks cannot share the tensor out."""
        shape = self.config.params[name].shape[:: 1 if name == EMBEDDING else -1]
        if self._by_columns(name):
            return shape[0], shape[1] / self.ranks
        rows = self._rows(name)
        return shape if rows is None else (len(rows) / self.ranks, *shape[1:])

    def split(self, name: str, ours: np.ndarray) -> Iterator[Rows]:
        whole, rows = _turned(name, ours), self._rows(name)
        if self._by_columns(name):
            yield from np.split(whole, self.ranks, axis=1)
        elif rows is None:
            yield from [whole] * self.ranks
        else:  # Clipping pads the vocabulary with its last row.
            shares = np.split(rows.clip(max=len(whole) - 1), self.ranks)
            yield from (_chosen(whole, own) for own in shares)

    def join(self, name: str, pieces: Iterable[Rows]) -> np.ndarray:
        """For a tensor that is not copied."""
        rows, whole = self._rows(name), None
        if rows is None:
            return np.concatenate([piece[:] for piece in pieces], axis=1).T
        for own, piece in zip(np.split(rows, self.ranks), pieces, strict=True):
            if whole is None:
                whole = np.empty((len(rows), *piece.shape[1:]), piece.dtype)
            for place, values in chunks_of(piece):
                whole[own[place]] = values
        assert whole is not None
        return _turned(
            name, whole[: self.config.vocab_size] if name in (EMBEDDING, HEAD) else whole
        )

    def _by_columns(self, name: str) -> bool:
        return self.config.params[name].split == INPUTS and name != EMBEDDING

    def _rows(self, name: str) -> np.ndarray | None:
        """Which of our rows the ranks hold, one rank after another. None if each has them all."""
        widths = self.config.params[name].widths
        if name in (EMBEDDING, HEAD):
            return np.arange(self.padded_vocab_size)
        if len(widths) == 2:  # A rank has its slice of the gate, then the same slice of up.
            gate, up = np.arange(sum(widths)).reshape(2, -1)
            slices = zip(*(np.array_split(half, self.ranks) for half in (gate, up)), strict=True)
            return np.concatenate([half for pair in slices for half in pair])
        return self._grouped_heads() if widths else None

    def _grouped_heads(self) -> np.ndarray:
        """For each key/value head in turn: its query heads, its key and its value."""
        config = self.config
        heads = np.arange(sum(config.qkv_widths)).reshape(-1, config.head_dim)
        groups = config.num_key_value_heads
        if self.interleaved_rope != config.interleaved_rope:
            # One pairs channel 2i with 2i + 1, the other i with i + half. A dot product is the
            # same in any order of channels, so queries and keys can take the other's.
            channels = np.arange(config.head_dim).reshape(
                (2, -1) if self.interleaved_rope else (-1, 2)
            )
            heads[:-groups] = heads[:-groups, channels.T.ravel()]
        parts = np.split(heads, [-2 * groups, -groups])
        return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).ravel()


def _chosen(whole: np.ndarray, rows: np.ndarray) -> LazyRows:
    shape = len(rows), *whole.shape[1:]
    return LazyRows(shape, whole.dtype, lambda start, stop: whole[rows[start:stop]])


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """Between our [in, out] and Megatron's [out, in]."""
    return tensor if name == EMBEDDING else tensor.T
