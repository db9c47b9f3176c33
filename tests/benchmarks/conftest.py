import pytest

from benchmarks.launcher import Launcher


@pytest.fixture(scope="session")
def launcher():
    """Each allocator's first run imports PyTorch, so keep the tests that use this in few files."""
    with Launcher() as started:
        yield started
