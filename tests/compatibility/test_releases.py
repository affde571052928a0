"""Programs and pickles from earlier releases keep working."""

import io
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import released
from flax import nnx

import jembed

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))
PICKLES = {
    f"{release.name}: {name}": (name, data)
    for release in RELEASES
    for name, data in pickle.loads((release / "pickles.pickle").read_bytes()).items()
}
NEW_DEFAULTS = {("jembed.unique", "on_overflow"): "'error'"}
"""Those that were changed on purpose. CHANGELOG.md has the upgrade step of each."""
INHERITED = ("set_raw_value", "set_value", "update_from_state")
"""`TableParam` once overrode these of Flax's methods, and passed their arguments on."""
UNDOCUMENTED = ("__init__", "offloaded", "read_only")
"""Of `PackedFeatures`, which only `pack` makes. No release's docs show them."""


def accepts_every_call(new, old):
    """A function may only gain optional parameters, after those that have a position."""
    if not isinstance(old, list):
        return new == old
    positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all(default != "required" or kind.startswith("VAR") for _, kind, default in added)
    )


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_public_name_keeps_its_signature(release):
    old, new = json.loads((release / "signatures.json").read_text()), released.signatures()
    assert len(old) > 150
    for (name, parameter), default in NEW_DEFAULTS.items():
        next(each for each in old[name] if each[0] == parameter)[2] = default
    for name in INHERITED:
        assert getattr(jembed.TableParam, name) is getattr(nnx.Param, name)
        old.pop(f"jembed.TableParam.{name}", None)
    for name in UNDOCUMENTED:
        old.pop(f"jembed.PackedFeatures.{name}", None)
    assert [n for n in old if n not in new or not accepts_every_call(new[n], old[n])] == []


@pytest.mark.standard_promotion
@pytest.mark.parametrize(("name", "data"), PICKLES.values(), ids=PICKLES)
def test_a_pickle_loads_and_works(name, data):
    make, use = released.PICKLED[name]
    loaded, fresh = pickle.loads(data), make()
    assert type(loaded) is type(fresh)
    jax.tree.map(np.testing.assert_array_equal, use(loaded), use(fresh))


@pytest.mark.parametrize("name", released.PICKLED)
def test_a_new_pickle_names_no_private_file(name):
    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    modules = set()
    Unpickler(io.BytesIO(pickle.dumps(released.PICKLED[name][0]()))).load()
    stable = {"jembed", "jembed.optim", "jembed.sharding", "jembed.linen", "jembed._pickled"}
    assert {module for module in modules if module.startswith("jembed")} <= stable
