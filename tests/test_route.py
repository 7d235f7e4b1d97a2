import numpy as np
import pytest

import moekern as mk
from layers import PLAIN, normal
from moekern.frameworks import to_numpy

pytestmark = pytest.mark.kernels

RULES = [
    {},
    {"renormalize": False},
    {"score": "sigmoid", "renormalize": False},
    {"score": "identity", "renormalize": False},
    {"score": "sigmoid", "bias": True, "scale": 2.5},
    {"score": "sigmoid", "bias": True, "bias_on": "logit"},
    {"score": "sqrt_softplus", "bias": True, "scale": 1.5},
    {"bias": True},
    {"score": "sigmoid", "bias": True, "n_group": 8, "topk_group": 4, "scale": 2.5},
    {"n_group": 4, "topk_group": 2, "group_score": "max", "renormalize": False},
    {"n_group": 4, "topk_group": 3},
]


def check(device, logits, top_k, **options):
    weights, indices = device.route(logits, top_k, **options)
    expected_weights, expected_indices = mk.reference.route(logits, top_k, **options)
    np.testing.assert_array_equal(indices, expected_indices, strict=True)
    assert weights.dtype == np.float32
    np.testing.assert_allclose(weights, expected_weights, rtol=1e-5, atol=1e-30)
    return weights, indices


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(("experts", "top_k"), [(8, 2), (56, 4), (256, 8), (384, 40), (2048, 32)])
def test_rules(device, rule, experts, top_k):
    rng = np.random.default_rng(0)
    # A negative bias makes every key negative, which a mask of zero would beat.
    options = rule | ({"bias": normal(rng, experts, scale=0.3) - 3} if "bias" in rule else {})
    check(device, normal(rng, 33, experts, scale=1.5), top_k, **options)


@pytest.mark.parametrize("dtype", PLAIN)
@pytest.mark.parametrize(
    ("experts", "top_k", "groups"),
    [(1, 1, 1), (60, 60, 1), (512, 22, 1), (4096, 9, 1), (96, 5, 96), (4096, 3, 4096)],
)
def test_sizes_and_dtypes(device, dtype, experts, top_k, groups):
    logits = normal(np.random.default_rng(1), 7, experts, dtype=dtype)
    check(device, logits, top_k, n_group=groups, topk_group=min(groups, 7))
    assert device.route(logits[:0], top_k)[1].shape == (0, top_k)


def test_ties_go_to_the_lowest_index(device):
    logits = np.zeros((1, 70), "float32")
    logits[0, 0] = -0.0
    assert device.route(logits, 3)[1].tolist() == [[0, 1, 2]]
    assert device.route(logits, 12, n_group=7, topk_group=2)[1].tolist() == [list(range(12))]


def test_saturated_scores_are_ranked_by_their_logits(device):
    assert device.route(np.float32([[20, 30]]), 1, score="sigmoid")[1].item() == 1
    assert device.route(np.float32([[-300, 0, -200]]), 2)[1].tolist() == [[1, 2]]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_any_logits_give_valid_distinct_ids(device, rule):
    rng = np.random.default_rng(2)
    options = rule | ({"bias": normal(rng, 64)} if "bias" in rule else {})
    logits = normal(rng, 6, 64)
    clean = device.route(logits, 6, **options)
    logits[1], logits[2, 9], logits[3], logits[4] = np.nan, np.nan, -np.inf, np.inf
    weights, indices = device.route(logits, 6, **options)
    assert all(len(set(row)) == 6 and set(row) <= set(range(64)) for row in indices.tolist())
    assert np.isnan(weights[1:3]).any(axis=1).all()
    np.testing.assert_array_equal(weights[[0, 5]], clean[0][[0, 5]])


@pytest.mark.parametrize("size", [-3e38, 1e30])
def test_huge_logits_still_share_the_weight(device, size):
    weights, _ = check(device, np.full((1, 8), size, np.float32), 2, renormalize=False)
    assert weights.tolist() == [[0.125, 0.125]]


def test_masked_logits_get_no_weight(device):
    weights, _ = check(device, np.float32([[-np.inf, 1, -np.inf, 1]]), 3)
    assert weights.tolist() == [[0.5, 0.5, 0]]


def test_routing_replay_leaves_later_rows_alone(mutable_front):
    logits = mutable_front.put(normal(np.random.default_rng(3), 64, 5)).T
    replay = mutable_front.put(np.full((8, 4), -7, np.int16))
    _, indices = mk.route(logits, 4, routing_replay_out=replay)
    np.testing.assert_array_equal(to_numpy(indices), mk.reference.route(logits, 4)[1])
    np.testing.assert_array_equal(
        to_numpy(replay), np.vstack([to_numpy(indices), np.full((3, 4), -7)])
    )
