"""Which optimizer the state in a table's records belongs to.

A record has room for one optimizer's state. The first that trains a store which was just opened
goes on from what is stored. Any later one starts afresh, as it would on a resident table.
"""

from jembed.offload._trainer import Trainer


class StateOwner:
    def __init__(self, label: str) -> None:
        self._label = label
        self._owner: object | None = None
        self._former: list[object] = []

    @property
    def exists(self) -> bool:
        return self._owner is not None

    def is_another_than(self, trainer: Trainer | None) -> bool:
        return trainer is not None and self.exists and trainer.identity is not self._owner

    def check_has_state(self, trainer: Trainer) -> None:
        if trainer.identity in self._former and trainer.training.state:
            raise ValueError(
                f"another optimizer has trained {self._label} since this one did, and an offloaded"
                " table keeps the state of only one. Make a new optimizer, or restore this one."
            )

    def give_up(self) -> None:
        """Comes before the state is dropped, which may fail halfway."""
        self._former.append(self._owner)

    def pass_to(self, trainer: Trainer) -> None:
        if self.is_another_than(trainer):
            self.give_up()
        self._former = [each for each in self._former if each is not trainer.identity]
        self._owner = trainer.identity
