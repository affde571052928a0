"""Tables in the files and state dicts of other frameworks."""
