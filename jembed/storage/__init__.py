"""Tables on their way to and from files: checkpoints, deltas and other frameworks' weights."""
