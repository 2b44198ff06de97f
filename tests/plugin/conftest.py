import pytest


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
