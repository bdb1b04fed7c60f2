"""Read table files of any supported format as chunks of string or typed Arrow columns.

The entry point is `headstart.io.files.open_table`. This package detects the file format, the
separator and the header. It does not infer column types, and it knows nothing of the command line.
"""

STANDARD_STREAM = "-"  # the path that denotes standard input or standard output
