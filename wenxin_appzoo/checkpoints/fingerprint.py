"""Telling a network's weights from others, whatever their layout in files or over ranks."""

import hashlib
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import numpy as np
from paddle import Tensor

from wenxin_appzoo.checkpoints.param_state import Source, set_source, stored_source_of
from wenxin_appzoo.common.errors import UserError

SAMPLED_VALUES = 256


class Fingerprint:
    """Any training moves nearly every value, so a sample of each tensor is enough.

    It has a level for the base and for each adapter. Samples are taken as tensors are read.
    """

    def __init__(self) -> None:
        self._levels: list[dict[str, bytes]] = []
        self._sources: list[dict[str, Source]] = []
        self._expected: dict[int, tuple[str, str]] = {}

    def watch(self, state: Mapping[str, Tensor]) -> None:
        self._levels.append({})
        self._sources.append({name: stored_source_of(tensor) for name, tensor in state.items()})
        for name, tensor in state.items():
            set_source(tensor, partial(_sampled, stored_source_of(tensor), self._levels[-1], name))

    def add_unread(self, name: str, source: Source) -> None:
        """To the last level, a tensor that this model has no place for."""
        _sampled(source, self._levels[-1], name)

    def read_rest(self, among: Container[str] | None = None) -> None:
        """For a model that is not filled, or for tensors that are about to get other sources."""
        for samples, sources in zip(self._levels, self._sources, strict=True):
            for name in sources.keys() - samples.keys():
                if among is None or name in among:
                    _sampled(sources[name], samples, name)

    def expect(self, digest: str, complaint: str) -> None:
        """Of the levels so far."""
        self._expected[len(self._levels)] = digest, complaint

    def settle(self, gather: Callable[[Any], list[Any]]) -> str:
        """Once every rank has read its tensors."""
        digest = ""
        for depth, of_ranks in enumerate(zip(*gather(self._levels), strict=True), start=1):
            samples = {name: sample for level in of_ranks for name, sample in level.items()}
            joined = b"".join(samples[name] for name in sorted(samples))
            digest = hashlib.sha256(digest.encode() + joined).hexdigest()[:32]
            expected, complaint = self._expected.get(depth, (digest, ""))
            if digest != expected:
                raise UserError(complaint)
        return digest


def _sampled(source: Source, samples: dict[str, bytes], name: str) -> np.ndarray:
    values = source()
    sample = values.reshape(-1)[:: values.size // SAMPLED_VALUES + 1]
    samples[name] = sample.astype(np.float32).tobytes()
    return values
