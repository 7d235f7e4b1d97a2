"""Same bits and isolation between tokens, for every op."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest

import moekern as mk
from layers import FORMATS, PLAIN, assert_same_bits, check, make_call, make_experts
from moekern.frameworks import to_numpy
from ops import EXPERTS, OPS, ROUTED, assert_all_same_bits, each_of, every_op
from placements import Placement, placed

pytestmark = pytest.mark.kernels

WILD = [-1, EXPERTS, -(2**31), 2**31 - 1, 1 << 16, -EXPERTS]


@every_op
def test_a_row_has_the_same_bits_in_any_batch(device, make):
    call = make(300, 0)
    whole, on_device = call.check(call.results(device)), call.on(device)
    for tokens in (*range(10), 16, 17, 21, 22, 33, 64, 65, 129):
        rows = slice(tokens + 1, 2 * tokens + 1)
        assert_all_same_bits(on_device[rows](), whole, rows)
    order = np.random.default_rng(0).permutation(300)
    assert_all_same_bits(call[order].results(device), whole, order)


@every_op
def test_100_repeats_give_the_same_bits(device, make):
    for tokens in (1, 24):
        call = make(tokens, 0).on(device)
        first, *others = (call() for _ in range(100))
        expected = [to_numpy(result).tobytes() for result in first]
        for results in others:
            assert [to_numpy(result).tobytes() for result in results] == expected


@pytest.mark.parametrize(("tokens", "top_k", "hidden"), [(64, 8, 256), (1, 8, 7168)])
def test_long_sums_repeat(device, tokens, top_k, hidden):
    call = make_call(make_experts(shape=(8, hidden, 32)), tokens, top_k)
    expected, on_device = check(device, call), device.put(call)
    for _ in range(100):
        assert_same_bits(mk.fused_moe(*on_device), expected)


@every_op
@pytest.mark.usefixtures("restore_threads")
def test_thread_counts_give_the_same_bits(make):
    call = make(150, 0)
    mk.set_num_threads(1)
    expected = call()
    for threads in (2, 7):
        mk.set_num_threads(threads)
        assert_all_same_bits(call(), expected)


@pytest.mark.usefixtures("restore_threads")
def test_python_threads_share_every_argument(device):
    mk.set_num_threads(2)
    calls = [make(40, 0).on(device) for make in OPS.values()]
    parts = [call[:tokens] for call in calls for tokens in (1, 40, 3, 40)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda part: part(), parts))
    for part, result in zip(parts, results, strict=True):
        assert_all_same_bits(result, part())


@every_op
@pytest.mark.parametrize("tokens", [8, 70])
def test_bad_values_stay_in_their_rows(device, make, tokens):
    clean = make(tokens, 0).results(device)
    for name in [k for k, array in make(1, 0).rows.items() if array.dtype != np.int32]:
        call = make(tokens, 0)
        array = call.rows[name]
        array[1], array[3], array[4] = np.nan, np.inf, -np.inf
        array[6] = 6e4 if array.dtype == np.float16 else 1e30
        array[7].flat[0] = np.nan
        results = call.results(device)
        others = np.setdiff1d(np.arange(tokens), [1, 3, 4, 6, 7])
        assert_all_same_bits([result[others] for result in results], clean, others)
        for row in (1, 7):
            assert any(np.isnan(result[row].astype("float32")).any() for result in results), name


@every_op
@pytest.mark.parametrize("size", [0, 1e-30, 1e-42])
def test_zero_and_tiny_rows_give_finite_results(device, make, size):
    call = make(5, 0)
    clean, first = call.results(device), next(iter(call.rows.values()))
    first[2] = first[2].astype(float) * size
    results = call.results(device)
    assert all(np.isfinite(result.astype("float32")).all() for result in results)
    assert_all_same_bits([result[[0, 1, 3, 4]] for result in results], clean, [0, 1, 3, 4])


@each_of(ROUTED)
@pytest.mark.parametrize("tokens", [7, 70])
def test_wild_ids_are_skipped_and_repeats_add(device, make, tokens):
    call = make(tokens, 0)
    ids = call.rows["topk_indices"]
    ids[:6, 0], ids[1], ids[6:] = WILD, WILD[:3], 3
    if "lora_indices" in call.rows:
        call.rows["lora_indices"][2:6] = [2, -(2**31), 2**31 - 1, -2]
    results = call.check(call.results(device))
    assert not results[0][1].any()


@pytest.mark.parametrize("name", ["layer-bf16", "layer-lora", "layer-lora-ragged", "bgmv"])
@pytest.mark.parametrize("tokens", [2, 70])
def test_unused_experts_and_adapters_may_hold_anything(device, name, tokens):
    call = OPS[name](tokens, 0)
    call.rows["topk_indices"][:] = 1, 3, -1
    if "lora_indices" in call.rows:
        call.rows["lora_indices"][:] = 1
    expected = call.check(call.results(device))

    def spoil(array):
        if array.dtype.name in PLAIN:
            by_expert = array.swapaxes(0, 1) if array.ndim == 4 else array
            by_expert[0], by_expert[2] = np.nan, np.inf
            if array.ndim == 4:
                array[0] = np.nan

    for name, value in call.shared.items():
        is_packed = name == "experts" and isinstance(value.fc1, mk.Quantized)
        for tree in [value.fc1_bias, value.fc2_bias] if is_packed else [value]:
            mk.pytree.map_arrays(spoil, tree)
    assert_all_same_bits(call.results(device), expected)


@pytest.mark.parametrize("rows", [0, 1, 8, 16, 32, 63, 64, 65])
@pytest.mark.parametrize(("format", "rounding"), [("bfloat16", None), ("fp8", "fp8")])
def test_any_number_of_rows_for_an_expert(device, rows, format, rounding):
    call = make_call(make_experts(format, shape=(2, 768, 384)), 70, top_k=1)
    call[3][:rows], call[3][rows:] = 0, 1
    check(device, call, activation_quant=rounding)


@pytest.mark.parametrize("format", FORMATS)
def test_packing_ignores_what_the_heap_held(device, format):
    """A size that is no multiple of a scale block."""
    x, experts, *routing = device.put(make_call(make_experts("float32", shape=(2, 96, 704)), 3))
    results = []
    for poison in (0x00, 0xFF):
        with placed(Placement(poison)):
            fc1, fc2 = (mk.quantize(w, format) for w in (experts.fc1, experts.fc2))
        results.append(mk.fused_moe(x, dataclasses.replace(experts, fc1=fc1, fc2=fc2), *routing))
    assert_same_bits(*results)
    assert np.isfinite(to_numpy(results[1]).astype("float32")).all()
