"""Output that the benchmark commands share."""


def print_row(*cells):
    """Print `cells` as one row of a Markdown table. Floats get three significant digits."""
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles):
    """Print the header row of a Markdown table, and the delimiter row below it."""
    print_row(*titles)
    print("|---" * len(titles) + "|", flush=True)
