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


def pytest_addoption(parser):
    parser.addoption("--record-features", action="store_true", help="update docs/features.md")


def pytest_configure(config):
    if config.getoption("--record-features") and not hasattr(config, "workerinput"):
        from tests.e2e.features import Recorder

        config.pluginmanager.register(Recorder())


def pytest_collection_modifyitems(config, items):
    other_target = "interpreter" if ON_GPU else "gpu"
    for item in items:
        if item.get_closest_marker(other_target):
            item.add_marker(pytest.mark.skip(reason=f"runs on the {other_target} target"))


@pytest.fixture
def install_package(tmp_path):
    """Lays out a distribution of one module with one entry point; returns the folder to import."""

    def install(group, name, source, attribute=""):
        (tmp_path / f"vendor_{name}.py").write_text(source)
        metadata = tmp_path / f"vendor_{name}-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text(f"Name: vendor-{name}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            f"[{group}]\n{name} = vendor_{name}{attribute}\n"
        )
        return tmp_path

    return install
