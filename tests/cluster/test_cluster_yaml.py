import re
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement

from cluster.support import ROOT

TEXT = (ROOT / "cluster.yaml").read_text()


@pytest.fixture(scope="module")
def config():
    """With Ray's defaults filled in, as `ray up` sees it."""
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(yaml.safe_load(TEXT))


def test_it_passes_rays_schema(config):
    from ray.autoscaler._private.util import validate_config

    validate_config(config)


def test_nothing_is_open_to_the_world(config):
    assert config["auth_mode"] == "token"
    assert "0.0.0.0" not in str(config)
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())


def test_it_installs_this_checkout_with_a_ray_and_extras_that_the_project_knows(config):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ((folder, source),) = config["file_mounts"].items()
    install = rf'cd {folder} && \S+pip install "ray\[default\]==(.+?)" "\.\[(.+?)\]"'
    (ray,) = (needed for needed in map(Requirement, project["dependencies"]) if needed.name == "ray")
    for commands in (config["head_setup_commands"], config["worker_setup_commands"]):
        version, extras = re.search(install, "\n".join(commands)).groups()
        assert source == "." and version in ray.specifier
        assert set(extras.split(",")) <= project["optional-dependencies"].keys()


def test_every_placeholder_is_marked():
    assert all("# EDIT" in line for line in TEXT.splitlines() if "-EDIT" in line)
