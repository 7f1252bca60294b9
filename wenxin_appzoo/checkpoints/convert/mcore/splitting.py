"""Each tensor rank's piece of a tensor. Here, as in Megatron, a matrix is [out, in]."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from wenxin_appzoo.checkpoints.convert.model import EMBEDDING, HEAD
from wenxin_appzoo.networks.decoder_config import DecoderConfig

_BY_COLUMNS = ("attention_out.weight", "down.weight")


@dataclass(frozen=True)
class Splitting:
    config: DecoderConfig
    ranks: int
    padded_vocab_size: int
    interleaved_rope: bool  # In Megatron, which need not pair channels as the model's family does.

    def is_copied(self, name: str) -> bool:
        return self._rows(name) is None and not name.endswith(_BY_COLUMNS)

    def piece_shape(self, name: str, ours: tuple[int, ...]) -> tuple[float, ...]:
        """With a fraction in it if the ranks cannot share the tensor out."""
        shape = ours if name == EMBEDDING else ours[::-1]
        if name.endswith(_BY_COLUMNS):
            return shape[0], shape[1] / self.ranks
        rows = self._rows(name)
        return shape if rows is None else (len(rows) / self.ranks, *shape[1:])

    def split(self, name: str, ours: np.ndarray) -> Iterator[np.ndarray]:
        whole, rows = np.ascontiguousarray(_turned(name, ours)), self._rows(name)
        if name.endswith(_BY_COLUMNS):
            yield from np.split(whole, self.ranks, axis=1)
        elif rows is None:
            yield from [whole] * self.ranks
        else:  # Clipping pads the vocabulary with its last row.
            yield from (whole.take(own, 0, mode="clip") for own in np.split(rows, self.ranks))

    def join(self, name: str, pieces: Iterable[np.ndarray]) -> np.ndarray:
        """For a tensor that is not copied."""
        rows, whole = self._rows(name), None
        if rows is None:
            return np.concatenate(list(pieces), axis=1).T
        for own, piece in zip(np.split(rows, self.ranks), pieces, strict=True):
            if whole is None:
                whole = np.empty((len(rows), *piece.shape[1:]), piece.dtype)
            whole[own] = piece
        assert whole is not None
        return _turned(
            name, whole[: self.config.vocab_size] if name in (EMBEDDING, HEAD) else whole
        )

    def _rows(self, name: str) -> np.ndarray | None:
        """Which of our rows the ranks hold, one rank after another. None if each has them all."""
        layer = name.split(".")[-2]
        if name in (EMBEDDING, HEAD):
            return np.arange(self.padded_vocab_size)
        if layer == "gate_up":  # A rank has its slice of the gate, then the same slice of up.
            gate, up = np.arange(2 * self.config.intermediate_size).reshape(2, -1)
            slices = zip(*(np.array_split(half, self.ranks) for half in (gate, up)), strict=True)
            return np.concatenate([half for pair in slices for half in pair])
        return self._grouped_heads() if layer == "qkv" else None

    def _grouped_heads(self) -> np.ndarray:
        """For each key/value head in turn: its query heads, its key and its value."""
        config = self.config
        heads = np.arange(sum(config.qkv_widths)).reshape(-1, config.head_dim)
        groups = config.num_key_value_heads
        if self.interleaved_rope != config.family.interleaved_rope:
            # One pairs channel 2i with 2i + 1, the other i with i + half. A dot product is the
            # same in any order of channels, so queries and keys can take the other's.
            channels = np.arange(config.head_dim).reshape(
                (2, -1) if self.interleaved_rope else (-1, 2)
            )
            heads[:-groups] = heads[:-groups, channels.T.ravel()]
        parts = np.split(heads, [-2 * groups, -groups])
        return np.concatenate([part.reshape(groups, -1) for part in parts], axis=1).ravel()


def _turned(name: str, tensor: np.ndarray) -> np.ndarray:
    """Between our [in, out] and Megatron's [out, in]."""
    return tensor if name == EMBEDDING else tensor.T
