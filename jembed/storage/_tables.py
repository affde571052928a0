from jembed._blocks._table_rows import Block, Spec  # noqa: F401
