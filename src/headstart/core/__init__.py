"""Mathematics on the array API: array helpers, linear algebra, losses and linear models."""
