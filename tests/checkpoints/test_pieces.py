"""Parts of tensors, against plain indexing."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from safetensors.numpy import save_file

from wenxin_appzoo.checkpoints.formats import rows
from wenxin_appzoo.checkpoints.pieces import Part, file_of_rank, open_saved, write_index
from wenxin_appzoo.common.errors import UserError


def random_part(rng):
    shape = rng.integers(1, 7, rng.integers(1, 4)).tolist()
    axis = None if rng.random() < 0.25 else int(rng.integers(len(shape)))
    length = np.prod(shape) if axis is None else shape[axis]
    ranges = np.sort(rng.integers(0, length + 1, 2 * rng.integers(1, 4))).reshape(-1, 2).tolist()
    span = np.sort(rng.integers(0, np.prod(shape) + 2, 2)).tolist() if rng.random() < 0.6 else None
    return Part(shape, axis, ranges, span)


def test_any_part_is_taken_and_put_as_by_its_indices(monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(2000):
        monkeypatch.setattr(rows, "_VALUES_AT_ONCE", int(rng.integers(1, 40)))
        part = random_part(rng)
        whole = np.arange(np.prod(part.shape)).reshape(part.shape)
        own = np.take(whole, [i for it in part.ranges for i in range(*it)], part.axis)
        own = own.reshape(-1)[slice(*part.span)] if part.span else own
        np.testing.assert_array_equal(part.take(whole), own, strict=True)
        is_flat = part.span or part.axis is None
        filled = np.full_like(whole, -1)
        part.put(filled, np.append(own, [-2, -2]) if is_flat else own)
        np.testing.assert_array_equal(filled, np.where(np.isin(whole, own), whole, -1))


def save(folder, whole, parts):
    for rank, part in enumerate(parts):
        save_file({"w": part.take(whole)}, folder / file_of_rank("model.safetensors", rank))
    write_index(folder / "model.safetensors", [{"w": part} for part in parts])
    return open_saved(folder / "model.safetensors")


SHAPE, SIZE = [16, 512, 1024], 1 << 23
LAYOUTS = {
    "flat": [Part(SHAPE, None, [ends]) for ends in pairwise((0, SIZE // 2 + 3, SIZE))],
    "experts": [Part(SHAPE, 0, [ends]) for ends in pairwise((0, 8, 16))],
    "spans of fused columns": [
        Part(SHAPE, 2, [[at, at + 256], [at + 512, at + 768]], span)
        for at in (0, 256)
        for span in pairwise((0, SIZE // 4 + 5, SIZE // 2))
    ],
}


@pytest.mark.parametrize("parts", LAYOUTS.values(), ids=LAYOUTS)
def test_a_rank_reads_its_part_beside_one_copy_of_the_whole(tmp_path, parts):
    whole = np.random.default_rng(0).random(SHAPE, np.float32)
    saved, wanted = save(tmp_path, whole, parts), Part(SHAPE, 0, [[4, 6]])
    tracemalloc.start()
    own = wanted.take(saved["w"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * whole.nbytes
    assert np.array_equal(own, whole[4:6]) and np.array_equal(saved["w"], whole)


def test_an_index_that_leaves_out_a_value_is_refused(tmp_path):
    parts = [Part([2, 3], None, [[0, 3]]), Part([2, 3], 1, [[0, 3]], [2, 5])]
    with pytest.raises(UserError, match="lacks a part of 'w'"):
        save(tmp_path, np.ones((2, 3), np.float32), parts)["w"]
