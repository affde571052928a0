"""Tables that are larger than their device's memory. What is public is exported by `jembed`."""
