"""The team of threads for which a kernel is written, on a GPU and in the interpreter."""
