"""Where a table lives, and which kernels serve it."""

import dataclasses
from typing import Any

import jax

from jembed import _implementations
from jembed._implementations import PLATFORMS_OF, Implementation


@dataclasses.dataclass(frozen=True)
class Placement:
    """Says where a table lives. Any field may be left out; `resolve` fills in the others.

    Attributes:
        device: a platform's name ("cpu", "gpu", ...) or a `jax.Device`. The table is made there,
            and JAX then runs there whatever uses it.
        implementation: "native", "pallas" or "xla".
    """

    device: Any = None
    implementation: Implementation | None = None

    def __post_init__(self) -> None:
        _implementations.check_name(self.implementation)
        if self.device is not None and not isinstance(self.device, str | jax.Device):
            raise TypeError(f"device is {self.device!r}. Give a platform's name or a jax.Device.")

    def resolve(self) -> "Placement":
        """A placement with a `jax.Device` and an implementation.

        A device implies the fastest implementation that can run on it. An implementation implies
        the default device if it runs there, and else the first of its own platform.

        Raises:
            ValueError: if the fields contradict each other, or there is no such device.
        """
        # A contradiction is one on every machine, so it comes before "this machine has no GPU".
        if isinstance(self.device, str):
            self._check_fits(self.device.lower())
        device = self._find_device()
        platform = _implementations.platform_of(device)
        self._check_fits(platform)
        return Placement(device, self.implementation or _implementations.fastest_usable(platform))

    def _runs_on(self, platform: str) -> bool:
        platforms = PLATFORMS_OF.get(self.implementation)  # type: ignore[arg-type]
        return platforms is None or {"gpu": "cuda"}.get(platform, platform) in platforms

    def _check_fits(self, platform: str) -> None:
        if not self._runs_on(platform):
            raise ValueError(
                f"implementation={self.implementation!r} cannot run on device={self.device!r}."
                " Leave one of the two out, and the other implies it."
            )

    def _find_device(self) -> Any:
        if isinstance(self.device, jax.Device):
            return self.device
        name = self.device
        if name is None:
            default = jax.default_device.value
            if not isinstance(default, jax.Device):
                default = jax.local_devices(backend=default)[0]
            if self._runs_on(_implementations.platform_of(default)):
                return default
            name = "cpu"
        try:
            return jax.local_devices(backend=name.lower())[0]
        except RuntimeError as error:
            here = ", ".join(sorted({jax.default_backend(), "cpu"}))
            raise ValueError(f"device is {name!r}, but JAX has only these here: {here}.") from error


def device_for(placement: Placement | None) -> Any:
    """The device to commit a new table to, or None to leave it to JAX as `nnx.Embed` does."""
    if placement is None:
        return None
    device = placement.resolve().device
    return None if placement.device is None and device == Placement().resolve().device else device


def implementation_for(placement: Placement | None) -> Implementation | None:
    """Only one that was asked for by name, so that an export can still choose XLA."""
    return None if placement is None else placement.implementation
