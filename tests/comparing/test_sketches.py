import math

import numpy as np
import pytest

from mpsshim.comparing import sketches


@pytest.mark.parametrize("shape", [(), (5,), (17,), (64, 16), (3, 100_003)])
def test_a_sketch_keeps_distances_and_its_own_size(shape):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=shape), rng.normal(size=shape)
    gap = sketches.gap(sketches.of(np.asarray(a)), sketches.of(np.asarray(b)))
    assert gap == pytest.approx(np.linalg.norm(a - b), rel=0.3 if math.prod(shape) > 17 else 1e-12)
    assert sketches.of(np.asarray(a)).values.size == 51


def test_one_wrong_element_a_wrong_order_and_a_nan_all_show():
    a = np.random.default_rng(0).normal(size=(400, 400))
    one, nan = a.copy(), a.copy()
    one[-1, -1] += 1
    nan[7, 7] = np.nan
    gaps = [sketches.gap(sketches.of(a), sketches.of(other)) for other in (one, a.T, nan)]
    assert 0.5 < gaps[0] < 1.5 and gaps[1] > 300 and gaps[2] == math.inf
