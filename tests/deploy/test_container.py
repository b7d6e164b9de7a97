"""The Dockerfile and the compose file, as far as they can be checked with no Docker engine."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from collector.model.errors import InputError
from collector.server.access import Access
from tests.daemons import ROOT, environment
from tests.server.settings import settings_from

DEPLOY = ROOT / "deploy"
INSTRUCTIONS = [
    (line.split()[0], line.split()[1:])
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    if line and not line.startswith("#")
]


def arguments(instruction):
    return [words for name, words in INSTRUCTIONS if name == instruction]


IMAGE_VARIABLES = dict(word.split("=") for words in arguments("ENV") for word in words)
COPIES = [words for words in arguments("COPY") if not words[0].startswith("--from")]


def health_check(daemon, variables):
    port = daemon.http.rpartition(":")[2]
    variables = environment({"OPCOLLECTOR_HTTP_LISTEN": f"0.0.0.0:{port}"} | variables)
    return subprocess.run([sys.executable, DEPLOY / "healthcheck.py"], env=variables, capture_output=True, text=True)


def test_health_check_passes_while_the_daemon_runs(daemon):
    assert health_check(daemon, {}).returncode == 0
    daemon.kill()
    done = health_check(daemon, {})
    assert done.returncode == 1
    assert done.stderr.startswith("the daemon does not answer")


def test_health_check_works_under_mutual_tls(start_daemon, tls):
    files = {"TLS_CERT": "tls.crt", "TLS_KEY": "tls.key", "TLS_CLIENT_CA": "ca.crt"}
    variables = {f"OPCOLLECTOR_{name}": str(tls / file) for name, file in files.items()}
    daemon = start_daemon(env=variables)
    own = {"OPCOLLECTOR_CERT_FILE": str(tls / "tls.crt"), "OPCOLLECTOR_KEY_FILE": str(tls / "tls.key")}
    assert health_check(daemon, variables | own).returncode == 0
    assert health_check(daemon, variables).returncode == 1


def test_image_is_not_root_and_lets_no_stranger_in_unless_told():
    ((user,),) = arguments("USER")
    assert int(user.partition(":")[0]) > 0
    with pytest.raises(InputError, match="reaches beyond this machine"):
        Access(settings_from({}, IMAGE_VARIABLES), IMAGE_VARIABLES)


def test_build_context_is_what_the_dockerfile_copies():
    admitted = re.findall(r"^!(.+)$", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert sorted(admitted) == sorted(source for words in COPIES for source in words[:-1])


@pytest.mark.interop
def test_what_the_dockerfile_copies_builds_a_whole_wheel(outside, tmp_path):
    for *sources, target in (words for words in COPIES if not words[-1].startswith("/")):
        for source in sources:
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, tmp_path / target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    subprocess.run([outside("uv"), "-m", "uv", "build", "--quiet", "--wheel"], cwd=tmp_path, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    files = {str(path.relative_to(tmp_path)) for path in (tmp_path / "collector").rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


@pytest.mark.interop
def test_compose_file_is_valid_and_its_parts_fit_together(outside):
    command = [outside("docker-compose"), "--file", DEPLOY / "compose.yaml", "config", "--format", "json"]
    project = json.loads(subprocess.check_output(command))
    services = project["services"]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounted = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    assert all(path.is_file() for path in mounted.values())

    daemon = services["opcollector"]
    assert Path(daemon["build"]["context"], daemon["build"]["dockerfile"]) == DEPLOY / "Dockerfile"
    variables = IMAGE_VARIABLES | daemon["environment"]
    settings = settings_from({}, variables)
    Access(settings, variables)
    assert [volume["target"] for volume in daemon["volumes"]] == [str(settings.data_dir)]

    (scraped,) = yaml.safe_load(project["configs"]["targets"]["content"])
    assert scraped["targets"] == [settings.http_listen.replace("0.0.0.0", "opcollector")]
    (source,) = yaml.safe_load((DEPLOY / "grafana/datasource.yml").read_text())["datasources"]
    assert source["url"] == f"http://prometheus:{services['prometheus']['ports'][0]['target']}"
    (provider,) = yaml.safe_load((DEPLOY / "grafana/provider.yml").read_text())["providers"]
    assert mounted[os.path.join(provider["options"]["path"], "opcollector.json")].name == "dashboard.json"
