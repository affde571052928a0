"""Frozen copies of a model, exports of it, and the `Server` that runs those."""
