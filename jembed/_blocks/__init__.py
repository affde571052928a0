"""Tables as blocks of logical rows, which is how files and copies see them."""
