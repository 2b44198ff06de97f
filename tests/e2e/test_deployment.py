"""The image's context and the Kubernetes manifest, as far as they can be tried here."""

import re
import tomllib

import pytest
import requests
import yaml

from tests.e2e.seeded import TINY, build_model, complete
from tests.e2e.server import serve
from tests.support import ROOT


def test_the_build_context_has_what_the_wheel_is_made_of():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, folders = settings["project"], settings["tool"]["setuptools"]["package-dir"].values()
    admitted = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    needed = "pyproject.toml", project["readme"], *project["license-files"], *folders
    assert set(admitted) == set(needed)


@pytest.mark.slow
def test_a_server_with_the_manifests_flags_answers_its_probes_and_has_the_metrics(tmp_path):
    deployment, _ = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    probes = [container[f"{kind}Probe"] for kind in ("startup", "readiness", "liveness")]
    model = build_model(tmp_path, "qwen3", **TINY | {"max_position_embeddings": 8192})
    flags = [*container["args"][1:], "--skip-tokenizer-init", "--max-num-seqs", 4]
    with serve(model, *flags, VLLM_API_KEY="none") as server:
        complete(server, [[5, 6]], 3, echo=False)
        assert requests.get(f"{server.url}/v1/models").status_code == 401
        assert all(requests.get(server.url + probe["httpGet"]["path"]).ok for probe in probes)
        metrics = requests.get(server.url + pod["metadata"]["annotations"]["prometheus.io/path"])
    named = set(re.findall(r"vllm:\w+", (ROOT / "docs/deployment.md").read_text()))
    assert named
    assert [name for name in named if f"\n{name}" not in metrics.text] == []
