from tests.io.fixtures import small_chunks, write_file  # noqa: F401
