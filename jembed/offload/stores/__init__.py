"""The backends that keep records, and the queue through which a table reaches one."""
