import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def orders():
    """A table with every column type, and a price that depends on each of the useful ones."""
    rng = np.random.default_rng(0)
    row_count = 900
    words = np.array(["plain", "box", "with", "ribbon", "left", "at", "door", "urgent", "gift"])
    X = pd.DataFrame(
        {
            "order_id": rng.permutation(row_count) + 1000,
            "weight": np.where(
                rng.random(row_count) < 0.1, np.nan, rng.normal(5000, 1000, row_count)
            ),
            "color": rng.choice(["red", "green", "blue", None], row_count),
            "placed": pd.Timestamp("2021-01-01")
            + pd.to_timedelta(rng.integers(900, size=row_count), "D"),
            "note": [" ".join(rng.choice(words, 5)) for _ in range(row_count)],
            "shop": "north",
        }
    )
    price = (
        X["weight"].fillna(8000) / 1000
        + 2 * (X["color"] == "red")
        + 2 * (X["placed"].dt.day_of_week >= 5)
        + 2 * X["note"].str.contains("urgent")
    )
    return X, price.rename("price")
