import fcntl
import os

import hypothesis
import pytest

import fronts
import moekern as mk

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Ranks that share a GPU wait for each other, so their streams must not share a queue.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ["HF_HUB_OFFLINE"] = "1"


# The same examples in every run, unless more are asked for with --hypothesis-profile=long.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.register_profile(
    "long", hypothesis.settings.get_profile("seeded"), derandomize=False, max_examples=1000
)
hypothesis.settings.register_profile(
    "unshrunk", hypothesis.settings.get_profile("seeded"), phases=[hypothesis.Phase.generate]
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run what is slow on a CPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs on a GPU, and with --slow also on the CPU")


def pytest_collection_modifyitems(config, items):
    # These take minutes, and a worker that met them last would end alone.
    items.sort(key=lambda item: "narrower_instruction_sets" not in item.name)
    capabilities = mk.capabilities()
    for item in items:
        if item.get_closest_marker("cuda") and not capabilities.cuda_devices:
            item.add_marker(pytest.mark.skip(reason=capabilities.cuda_error))
        elif item.get_closest_marker("slow") and not (
            item.get_closest_marker("cuda") or config.getoption("--slow")
        ):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))


def _fixture(choices):
    marked = [
        pytest.param(f, id=str(f), marks=[pytest.mark.cuda] * (f.device == "cuda")) for f in choices
    ]
    return pytest.fixture(params=marked)


@_fixture([fronts.NUMPY, fronts.TORCH_CUDA])
def device(request):
    """One front end for each device, for tests of the kernels."""
    return request.param


@_fixture(fronts.ALL)
def front(request):
    return request.param


@_fixture([f for f in fronts.ALL if f.framework == "torch"])
def torch_front(request):
    return request.param


@_fixture([f for f in fronts.ALL if f.framework == "jax"])
def jax_front(request):
    return request.param


@_fixture([f for f in fronts.ALL if f.framework != "jax"])
def mutable_front(request):
    return request.param


@pytest.fixture
def restore_threads():
    yield
    mk.set_num_threads(0)


@pytest.fixture
def much_memory(device):
    """Tests that take gigabytes run one at a time, and give them back."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if device.device == "cuda":
            import torch

            torch.cuda.empty_cache()
