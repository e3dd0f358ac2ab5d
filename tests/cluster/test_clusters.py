"""A process has one Ray connection, so each kind of cluster gets a pytest run of its own: the `on_*.py` files."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cluster.support import ROOT, cluster_environment


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("file", sorted(Path(__file__).parent.glob("on_*.py")), ids=lambda file: file.stem)
def test_cluster(file):
    with cluster_environment() as environment:
        if "tls" in file.stem:  # Ray reads these when it is imported
            environment |= tls_variables(Path(environment["HOME"]))
        command = [sys.executable, "-m", "pytest", str(file), "-q", "-p", "no:cacheprovider", "--timeout=600"]
        assert subprocess.call(command, env=environment, cwd=ROOT) == 0, "see its output"


def tls_variables(folder):
    if shutil.which("openssl") is None:
        pytest.skip("making a certificate needs openssl")
    key, certificate = str(folder / "key.pem"), str(folder / "certificate.pem")
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", certificate]
    subprocess.run([*command, *subject], check=True, capture_output=True)
    files = {"RAY_TLS_SERVER_KEY": key, "RAY_TLS_SERVER_CERT": certificate, "RAY_TLS_CA_CERT": certificate}
    return files | {"RAY_USE_TLS": "1"}
