import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Remove the developer's API key and base URL before any client is created. Subprocesses inherit this environment.
for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
    del os.environ[name]

# A shell starts background jobs with SIGINT ignored, which would make the KeyboardInterrupt tests hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("CALLSTREAM_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(scope="session")
def recordings():
    directory = os.environ.get("CALLSTREAM_RECORDINGS")
    if not directory:
        pytest.skip("set CALLSTREAM_RECORDINGS to a directory of recorded API traffic")
    return Path(directory)
