"""Read a file's columns through `headstart.tables.parsing`, and parse its target."""
