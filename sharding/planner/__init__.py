"""Chooses placements. It stands on tables and rules, which stand on the rest of `sharding`."""
