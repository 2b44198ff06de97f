import pytest
from hypothesis import HealthCheck, settings

from tests.support import ON_GPU

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    other_target = "interpreter" if ON_GPU else "gpu"
    for item in items:
        if item.get_closest_marker(other_target):
            item.add_marker(pytest.mark.skip(reason=f"runs on the {other_target} target"))
