import pytest

from mainline_jobs.testing.sandbox import open_sandbox


@pytest.fixture
def jobs(broker, url):
    with open_sandbox(broker, url) as sandbox:
        yield sandbox
