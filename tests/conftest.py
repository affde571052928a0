import contextlib
import dataclasses
import gc
import os
import signal
import warnings

import hypothesis
import jax

# Pallas's interpreter would import this in the middle of a test, which empties jit's caches.
import jax.experimental.pallas.fuser
import pytest

import jembed
from jembed.pallas_kernels._tiling import BLOCK_SIZES

# This older code generator compiles in two thirds of the time. Later releases have only the other.
if jax.__version_info__ < (0, 11):
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

ON_CPU = jax.default_backend() == "cpu"
SIMULATOR = pytest.StashKey()
# Nearly all of the suite's time is compilation. This only turns LLVM's passes off, not XLA's.
jax.config.update("jax_disable_most_optimizations", ON_CPU)


def pytest_addoption(parser):
    parser.addoption(
        "--every-implementation",
        action="store_true",
        help="on a CPU, run each test on XLA and in Pallas's interpreter too",
    )
    parser.addoption(
        "--simulate-gpu",
        action="store_true",
        help="on a CPU, make the GPU's kernels the default, and execute their PTX",
    )
    parser.addoption("--large", action="store_true", help="also run what needs gigabytes")
    parser.addoption("--combinations", type=int, default=0, help="draw so many more combinations")
    parser.addoption("--lives", type=int, default=20, help="draw so many lives of a model")
    parser.addoption("--draw-seed", type=int, default=0, help="draw other combinations and lives")


def pytest_configure(config):
    config.stash[SIMULATOR] = None
    if config.getoption("simulate_gpu"):
        from tests.gpu.simulator.hook import Simulator

        config.stash[SIMULATOR] = simulator = Simulator()
        stack = contextlib.ExitStack()
        stack.enter_context(simulator.as_the_gpu())
        config.add_cleanup(stack.close)


def runs_gpu_kernels(config):
    return not ON_CPU or config.getoption("simulate_gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not runs_gpu_kernels(item.config):
        pytest.skip("needs a GPU, or --simulate-gpu")
    if item.get_closest_marker("large") and not item.config.getoption("large"):
        pytest.skip("needs much memory or time, and so --large")


def pytest_collection_finish():
    """Tracing makes many objects, and Python's collector would keep walking over all the others."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_generate_tests(metafunc):
    if "implementation" not in metafunc.fixturenames:
        return
    names = ["native", "xla", "pallas"] if ON_CPU else ["xla", "pallas"]
    if ON_CPU and not metafunc.config.getoption("every_implementation"):
        names = ["pallas" if metafunc.config.getoption("simulate_gpu") else "native"]
    metafunc.parametrize("implementation", names, indirect=True)


@pytest.fixture
def implementation(request):
    if request.param == "pallas":
        request.getfixturevalue("few_rows_in_flight")
    return request.param


@pytest.fixture
def few_rows_in_flight(monkeypatch, pytestconfig):
    """Each is more for the interpreter to compile. tests/gpu interprets the real block sizes."""
    for kind, sizes in () if runs_gpu_kernels(pytestconfig) else BLOCK_SIZES.items():
        monkeypatch.setitem(BLOCK_SIZES, kind, dataclasses.replace(sizes, max_rows_in_flight=2))


@pytest.fixture(autouse=True)
def strict_promotion(request):
    lenient = request.node.get_closest_marker("standard_promotion")
    with jax.numpy_dtype_promotion("standard" if lenient else "strict"):
        yield


@pytest.fixture(autouse=True)
def counted_launches(request):
    """In a simulation, a test that is meant for a GPU fails if it ran none of the GPU's kernels."""
    if (simulator := request.config.stash[SIMULATOR]) is None:
        yield
        return
    simulator.launches.clear()
    simulator.lowered.clear()
    yield
    assert simulator.launches or simulator.lowered or not request.node.get_closest_marker("gpu")


@pytest.fixture
def simulator(pytestconfig):
    return pytestconfig.stash[SIMULATOR] or pytest.skip("needs --simulate-gpu")


@pytest.fixture(autouse=True)
def warnings_on_time(monkeypatch, pytestconfig):
    """A GPU's warnings arrive later, so each block that catches warnings ends by fetching them."""
    if not runs_gpu_kernels(pytestconfig):
        yield
        return
    leave = warnings.catch_warnings.__exit__

    def fetch_and_leave(self, *exception):
        try:
            if self._record:
                jembed.flush_warnings()
        finally:
            leave(self, *exception)

    monkeypatch.setattr(warnings.catch_warnings, "__exit__", fetch_and_leave)
    yield
    jax.block_until_ready(jax.device_put(0) + 1)
    jembed.flush_warnings()


@pytest.fixture
def placement(implementation):
    return jembed.Placement(implementation=implementation)


@pytest.fixture
def fully_optimized():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", ON_CPU)


@pytest.fixture
def interruptible():
    """A shell's background job starts with Ctrl-C ignored."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.fixture
def x64():
    # Set for all threads, since XLA's own run the callbacks.
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True, scope="module")
def forget_compiled_programs():
    """Each program holds memory maps, of which a process may only have so many."""
    yield
    jax.clear_caches()
