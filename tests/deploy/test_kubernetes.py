import ssl
import subprocess
import urllib.request
from pathlib import Path

import pytest
import yaml

from collector.server.access import Access
from collector.server.settings import Settings
from tests.daemons import ROOT
from tests.server.settings import settings_from

pytestmark = pytest.mark.interop

FOLDERS = sorted(str(path.parent.relative_to(ROOT)) for path in ROOT.glob("deploy/**/kustomization.yaml"))


def render(outside, folder):
    return subprocess.check_output([outside("kubectl"), "kustomize", ROOT / folder], text=True)


@pytest.mark.parametrize("folder", FOLDERS)
def test_manifests_fit_the_schemas_of_kubernetes(outside, folder, tmp_path):
    validate = [Path(outside("kubernetes")).with_name("kubernetes-validate"), "--strict", tmp_path / "all.yaml"]
    (tmp_path / "all.yaml").write_text(render(outside, folder))
    subprocess.run(validate, check=True)


def test_daemon_starts_with_the_pods_settings_and_answers_its_probes(outside, start_daemon, tls, tmp_path):
    objects = list(yaml.safe_load_all(render(outside, "deploy/kubernetes/base")))
    (stateful,) = (found["spec"] for found in objects if found["kind"] == "StatefulSet")
    (container,) = stateful["template"]["spec"]["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert set(variables) <= {f"OPCOLLECTOR_{name.upper()}" for name in Settings.model_fields}

    # Each volume becomes a folder of its name.
    for mount in container["volumeMounts"]:
        (tmp_path / mount["name"]).mkdir(exist_ok=True)
        for name, value in variables.items():
            if Path(value).is_relative_to(mount["mountPath"]) and not Path(value).is_relative_to(tmp_path):
                variables[name] = str(tmp_path / mount["name"] / Path(value).relative_to(mount["mountPath"]))
    for right in ("write", "read", "admin"):
        (tmp_path / "tokens" / right).write_text(f"token-to-{right}\n")
    settings = settings_from({}, variables)
    Access(settings, variables)  # it may listen on the pod's addresses, though here it stays on loopback
    assert settings.data_dir == tmp_path / stateful["volumeClaimTemplates"][0]["metadata"]["name"]

    ports = {port["name"]: f"0.0.0.0:{port['containerPort']}" for port in container["ports"]}
    assert ports == {"grpc": settings.listen, "http": settings.http_listen}
    for service in (found["spec"] for found in objects if found["kind"] == "Service"):
        assert service["selector"].items() <= stateful["template"]["metadata"]["labels"].items()
        assert {port["targetPort"] for port in service["ports"]} == set(ports)

    address = start_daemon(data_dir=settings.data_dir, env=variables).http.partition("://")[2]
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=tls / "ca.crt"))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
        probe = container[kind]["httpGet"]
        assert probe["port"] == "http"
        with opener.open(f"{probe['scheme'].lower()}://{address}{probe['path']}", timeout=60) as reply:
            assert reply.status == 200
