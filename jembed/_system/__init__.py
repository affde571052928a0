"""What jembed asks of the operating system and of Python itself."""
