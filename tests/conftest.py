import sys

import pytest
from hypothesis import settings

settings.register_profile("deterministic", derandomize=True, deadline=None, database=None)
settings.load_profile("deterministic")


@pytest.fixture(autouse=True)
def _seed_torch():
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(0)
