"""Products by group, against one product for each row."""

from itertools import product

import numpy as np
import paddle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import assert_agree, random
from wenxin_appzoo.kernels.dispatch import padded_sizes
from wenxin_appzoo.kernels.grouped import Grouping, grouped_linear
from wenxin_appzoo.kernels.panels import Panels

GROUPS = [
    np.array(sizes)
    for sizes in ([1], [0, 3, 0, 0, 1], [300, 0, 25, 24], [0, 0, 70], [4, 4, 0, 4, 4])
]


def row_by_row(x, weight, groups):
    own = paddle.gather(weight, paddle.to_tensor(np.repeat(np.arange(len(groups)), groups)))
    return paddle.matmul(x.unsqueeze(1), own).squeeze(1)


@pytest.mark.parametrize("groups", GROUPS)
def test_values_and_gradients(groups):
    assert_agree(
        lambda x, weight: grouped_linear(x, weight, Grouping(groups)),
        lambda x, weight: row_by_row(x, weight, groups),
        random(groups.sum(), 37),
        random(len(groups), 37, 21),
    )


@pytest.mark.parametrize("groups", GROUPS)
def test_weights_arranged_for_generation(compiled, groups):
    x, bits = (
        paddle.to_tensor(random(groups.sum(), 37)),
        random(len(groups), 21, 37).view(np.uint32),
    )
    rows = (bits & 0xFFFF0000).view(np.float32)
    expected = row_by_row(x, paddle.to_tensor(rows.swapaxes(1, 2).copy()), groups)
    for held in (rows, (bits >> 16).astype(np.uint16)):
        found = Panels(held.swapaxes(1, 2)).product(x, None, Grouping(groups))
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-4)


def test_counts_that_do_not_fit_are_refused(compiled):
    x, weight = paddle.zeros([4, 3]), paddle.zeros([2, 3, 5])
    for groups in ([2, 3], [2, 1, 1]):
        with pytest.raises(ValueError, match=r"Expected|Cannot multiply"):
            grouped_linear(x, weight, Grouping(np.array(groups)))


@pytest.mark.parametrize("build", ["paddle"], indirect=True)
@given(
    st.lists(st.integers(0, 3) | st.integers(0, 4000), min_size=1, max_size=8), st.integers(0, 256)
)
def test_padding_drops_no_token_and_costs_the_least(loads, launch):
    loads = np.array([*loads, 1])
    sizes, tile = padded_sizes(loads, launch)
    assert (sizes >= loads).all() and not sizes[loads == 0].any() and not (sizes % tile).any()
    assert sizes.sum() < loads.sum() + np.count_nonzero(loads) * (launch + tile)

    def cost(sizes):
        return sizes.sum() + launch * len(list(Grouping(sizes).runs()))

    def padded(cuts):
        runs = np.split(-(-loads // tile) * tile, np.flatnonzero(cuts) + 1)
        return np.concatenate([run.max() * (run > 0) for run in runs])

    assert cost(sizes) == min(cost(padded(cuts)) for cuts in product((0, 1), repeat=len(loads) - 1))
