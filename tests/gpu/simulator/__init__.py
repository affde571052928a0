"""Runs jembed's GPU kernels without a GPU: it compiles them for an H100, and executes their PTX.

`hook.py` puts a host callback in the place of each kernel, `decode.py` parses the PTX, and
`machine.cc` runs it with a program counter for each thread. docs/gpu.md says what fails a launch,
what is counted, and what a simulation cannot show.
"""
