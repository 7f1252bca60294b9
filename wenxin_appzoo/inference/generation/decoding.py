"""Feeding tokens to a decoder with a KV cache: in the network itself, or in a static graph."""

from collections.abc import Callable, Sequence
from itertools import accumulate, chain, compress, zip_longest
from typing import Any, Protocol

import numpy as np
import paddle
from paddle import Tensor

from wenxin_appzoo.data.examples import Examples
from wenxin_appzoo.data.images import images_of
from wenxin_appzoo.inference.generation.multi_lora import MultiLora
from wenxin_appzoo.kernels import native
from wenxin_appzoo.kernels.batched_cache import BatchedCache
from wenxin_appzoo.kernels.kv_cache import SeparateCaches
from wenxin_appzoo.networks.base import Network
from wenxin_appzoo.networks.layers.vision_inputs import VisionInputs
from wenxin_appzoo.parallel.collectives import Group
from wenxin_appzoo.parallel.ranks import ONE_PROCESS, Ranks

Visions = Sequence[VisionInputs | None]  # One for each sequence, or none at all.
# A graph holds the scores of its new tokens against all, so it gets few at once.
PROMPT_CHUNK = 512


class Decoding(Protocol):
    """The sequences of one batch."""

    def feed(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        """Append tokens to each sequence, and return the fp32 logits of what follows."""

    def keep(self, rows: Sequence[int]) -> None:
        """Drop all sequences but these, which are in ascending order."""

    def fork(self, rows: Sequence[int]) -> None:
        """As `keep`, but a sequence is copied for each further time that it is named."""


class DecoderRuntime:
    verifies_drafts = False  # Whether it starts an `EagerDecoding`, as prompt lookup needs.

    def vision_inputs(
        self, prompt: Sequence[int], images: Sequence[np.ndarray]
    ) -> VisionInputs | None:
        """A prompt's images, to pass on with each part of it and with each token of the reply."""
        return None

    def start(self, capacities: Sequence[int], visions: Visions = ()) -> Decoding:
        """Empty sequences that will hold at most so many tokens."""
        raise NotImplementedError

    def new_seeds(self, count: int) -> list[int]:
        """For sampled replies that are given none."""
        return np.random.default_rng().integers(2**63, size=count).tolist()

    def __call__(self, batch: Examples) -> np.ndarray:
        """The logits after each row. Its last token comes alone, which tests the cache."""
        rows = [row.tolist() for row in batch.rows("input_ids")]
        visions = list(map(self.vision_inputs, rows, images_of(batch)))
        decoding = self.start(batch.lengths.tolist(), visions)
        decoding.feed([row[:-1] for row in rows])
        return decoding.feed([row[-1:] for row in rows]).numpy()


class EagerDecoder(DecoderRuntime):
    """Under TP, all ranks get the same logits and seeds, and so choose the same tokens."""

    verifies_drafts = True

    def __init__(self, model: Any, ranks: Ranks = ONE_PROCESS) -> None:
        self._model, self.config, self.adapters = model, model.config, MultiLora(model)
        self._ranks = ranks

    def new_seeds(self, count: int) -> list[int]:
        return self._ranks.agreed(super().new_seeds(count))

    def vision_inputs(
        self, prompt: Sequence[int], images: Sequence[np.ndarray]
    ) -> VisionInputs | None:
        model, rows = self._model, [np.array(prompt)]
        return model.network.vision_inputs(rows, [images], model.assets.images) if images else None

    def start(self, capacities: Sequence[int], visions: Visions = ()) -> "EagerDecoding":
        decoding = EagerDecoding(self._model, self.adapters, self._ranks.groups.tensor)
        for capacity, vision in zip_longest(capacities, visions):
            decoding.add(capacity, vision)
        return decoding


class GraphDecoder(DecoderRuntime):
    def __init__(self, predictor: Any, config: Network) -> None:
        self._predictor, self._config = predictor, config
        self._outputs = list(map(predictor.get_output_handle, predictor.get_output_names()))
        self._too_small = paddle.zeros([1])

    def start(self, capacities: Sequence[int], visions: Visions = ()) -> Decoding:
        return _GraphDecoding(self._run, self._config, len(capacities))

    def _run(self, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs are the predictor's own buffers, which its next run would overwrite.

        Handing it others, which it must replace, saves a copy of the whole KV cache.
        """
        outputs = self._predictor.run(inputs)
        for handle in self._outputs:
            handle.share_external_data(self._too_small)
        return outputs


class EagerDecoding:
    """Sequences may also join it at any time, and one that is fed no tokens sits out."""

    def __init__(self, model: Any, adapters: MultiLora, tp: Group) -> None:
        self._model, self._adapters, self._tp = model, adapters, tp
        layers, heads, size = model.config.kv_shape
        is_compiled = native.library is not None and paddle.get_device() == "cpu"
        self.caches = (
            SeparateCaches(layers, heads // tp.size, size) if is_compiled else BatchedCache()
        )
        self._visions: list[VisionInputs | None] = []
        self._adapter_names: list[str | None] = []

    def add(
        self, capacity: int, vision: VisionInputs | None = None, adapter: str | None = None
    ) -> int:
        """Returns the new sequence's index. Those that were there or later move up by one."""
        index = self.caches.add(capacity)
        self._visions.insert(index, vision)
        self._adapter_names.insert(index, adapter)
        return index

    def feed(self, tokens: Sequence[Sequence[int]], every_token: bool = False) -> Tensor:
        return self.feed_scoring(
            tokens, [len(it) if every_token else min(len(it), 1) for it in tokens]
        )

    @paddle.no_grad()
    def feed_scoring(self, tokens: Sequence[Sequence[int]], scored: Sequence[int]) -> Tensor:
        """With the logits after so many of each sequence's last tokens."""
        counts, ids = [len(row) for row in tokens], list(chain(*tokens))
        vision, layout = self._vision(counts), self.caches.extend(counts)
        spans = zip(accumulate(counts), scored, strict=True)
        wanted = np.array([place for end, count in spans for place in range(end - count, end)])
        with self._model.autocast(), self._adapters.applied(self._adapter_names, counts, scored):
            hidden = self._model.states(np.array(ids), layout, wanted, vision)
            logits = self._model.network.logits(hidden).astype("float32")
        # A head that TP cannot split runs on each rank, and their last bits may differ.
        return (
            self._tp.broadcast(logits) if self._model.config.vocab_size % self._tp.size else logits
        )

    def keep(self, rows: Sequence[int]) -> None:
        self.caches.keep(rows)
        self._visions = [self._visions[row] for row in rows]
        self._adapter_names = [self._adapter_names[row] for row in rows]

    def fork(self, rows: Sequence[int]) -> None:
        caches = self.caches
        spans = {row: caches.read(row, 0, caches.lengths[row]) for row in set(rows)}
        copies = [
            (caches.limits[row], self._visions[row], self._adapter_names[row]) for row in rows
        ]
        self.keep([])
        for index, row in zip([self.add(*copy) for copy in copies], rows, strict=True):
            caches.append(index, spans[row])

    def _vision(self, counts: Sequence[int]) -> VisionInputs | None:
        """That of so many more tokens of each sequence."""
        fed = list(compress(zip(self._visions, self.caches.lengths, counts, strict=True), counts))
        if not any(vision for vision, _, _ in fed):
            return None
        parts = [
            vision.between(past, past + count) if vision else VisionInputs.blank(count)
            for vision, past, count in fed
        ]
        return VisionInputs.joined(parts)


class _GraphDecoding:
    """Rows are padded on the left, and positions follow from the mask, never from token ids."""

    def __init__(
        self, run: Callable[[list[Tensor]], list[Tensor]], config: Network, rows: int
    ) -> None:
        self._run_graph = run
        # Runtimes dislike empty tensors, so the cache starts with one masked place.
        self._mask: np.ndarray = np.zeros((rows, 1), np.int64)
        layers, heads, size = config.kv_shape
        self._past = [paddle.zeros([rows, heads, 1, size]) for _ in range(2 * layers)]

    def feed(self, tokens: Sequence[Sequence[int]]) -> Tensor:
        counts = np.array([len(row) for row in tokens])
        real = np.arange(counts.max())[::-1] < counts[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = np.concatenate(tokens)
        for start in range(0, real.shape[1], PROMPT_CHUNK):
            logits = self._run(*(x[:, start : start + PROMPT_CHUNK] for x in (ids, real)))
        return logits

    def _run(self, ids: np.ndarray, real: np.ndarray) -> Tensor:
        self._mask = np.concatenate([self._mask, real], axis=1)
        inputs = [
            paddle.to_tensor(np.ascontiguousarray(ids)),
            paddle.to_tensor(self._mask),
            *self._past,
        ]
        logits, *self._past = self._run_graph(inputs)
        return logits

    def keep(self, rows: Sequence[int]) -> None:
        self._mask, index = self._mask[list(rows)], paddle.to_tensor(list(rows))
        self._past = [paddle.gather(tensor, index) for tensor in self._past]

    fork = keep
