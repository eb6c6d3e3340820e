import json

import pytest
from click.testing import CliRunner

from mainline_jobs.cli import main


@pytest.fixture
def run(url):
    def run(*arguments, exit_code=0):
        # In colour, or click would strip the very sequences that these tests look for.
        result = CliRunner().invoke(
            main, arguments, env={"DATABASE_URL": url}, catch_exceptions=False, color=True
        )
        assert result.exit_code == exit_code, result.output
        return (
            json.loads(result.stdout, parse_constant=pytest.fail) if "--json" in arguments else result.output
        )

    return run
