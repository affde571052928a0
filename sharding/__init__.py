"""How the row operations and their gradients behave on a mesh of devices."""
