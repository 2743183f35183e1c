"""Java and Go programs in a container. Compiling them is slow: the first Go build takes half a minute."""

import os
import shutil
import subprocess

import pytest

from tests.egress.conftest import hosts, mock_hosts, network_server, private_ca, sh  # noqa: F401
from tests.egress.test_guest_programs import GREETINGS, URLS, repeat_without_proxy_variables, require_program

JAVA_SOURCE = """class Get { public static void main(String[] urls) throws Exception {
  for (var url : urls) java.net.URI.create(url).toURL().openStream().transferTo(System.out); } }"""
GO_SOURCE = """package main
import ("io"; "net/http"; "os")
func main() { for _, url := range os.Args[1:] {
  reply, err := http.Get(url); if err != nil { panic(err) }; io.Copy(os.Stdout, reply.Body) } }"""


@require_program("javac")
def test_java_program_uses_proxy(sh):  # noqa: F811
    # Without the options, Java has neither a proxy nor a named trust store.
    command = f"java -Xshare:auto -XX:TieredStopAtLevel=1 Get.java {URLS}"
    assert (
        sh.read_stdout(f"set -e; echo '{JAVA_SOURCE}' > Get.java; {command}; env -u JAVA_TOOL_OPTIONS {command}")
        == GREETINGS * 2
    )


@pytest.mark.skipif(not shutil.which("go"), reason="go is not installed")
def test_go_program_uses_proxy(sh, tmp_path):  # noqa: F811
    (tmp_path / "get.go").write_text(GO_SOURCE)
    offline_environment = {"CGO_ENABLED": "0", "GOPROXY": "off", "GOTOOLCHAIN": "local"}
    subprocess.run(["go", "build", "get.go"], cwd=tmp_path, env=os.environ | offline_environment, check=True)
    program = sh.server.client.files.create(file=tmp_path / "get", purpose="user_data")
    assert (
        sh.read_stdout(repeat_without_proxy_variables(f"chmod +x get; ./get {URLS}"), file_ids=[program.id])
        == GREETINGS * 2
    )
