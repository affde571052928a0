import hypothesis
import jax

# Pallas's interpreter would import this in the middle of a test, which empties jit's caches.
import jax.experimental.pallas.fuser
import pytest

import jembed

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")

ON_CPU = jax.default_backend() == "cpu"


@pytest.fixture(params=["native", "xla", "pallas"] if ON_CPU else ["xla", "pallas"])
def implementation(request):
    return request.param


@pytest.fixture(autouse=True)
def strict_promotion(request):
    lenient = request.node.get_closest_marker("standard_promotion")
    with jax.numpy_dtype_promotion("standard" if lenient else "strict"):
        yield


@pytest.fixture
def placement(implementation):
    return jembed.Placement(implementation=implementation)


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
