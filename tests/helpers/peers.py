"""PyTorch and FBGEMM, where they are installed."""

import importlib
import os

import pytest


def peer(name):
    """JEMBED_REQUIRE_PEERS=1 makes a missing peer a failure."""
    required = os.environ.get("JEMBED_REQUIRE_PEERS") == "1"
    return importlib.import_module(name) if required else pytest.importorskip(name)


@pytest.fixture(scope="module")
def torch():
    return peer("torch")
