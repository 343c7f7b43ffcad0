"""The BLS example and a language model on two Ray nodes, deployed as the manual says."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import openai
import psutil
import yaml

import netkiln.text
from scripts.ray_cluster import local_cluster
from tests.checkpoints import save_random, save_tokenizer
from tests.serve.transports.servers import json_request, wait_until

ROOT = Path(__file__).parents[2]
CLIENT = Path(os.environ["NETKILN_REFERENCE"], "acceptance/bls_client.py")


def deploy(variables, file, texts):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", (ROOT / "docs/cluster.md").read_text(), re.DOTALL)[1])
    config |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
    config["applications"][0]["args"]["model_repository"] = [str(ROOT / "examples/bls/models"), str(texts)]
    file.write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", "--non-blocking", file]
    subprocess.run(command, env=variables, check=True, timeout=180)
    return f"127.0.0.1:{port}"


def call(address, method, path, body=None):
    with closing(http.client.HTTPConnection(address, timeout=120)) as connection:
        connection.request(method, path, body)
        response = connection.getresponse()
        return response.status, response.read().decode()


def descendants(process, words):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            found += [child] if words in " ".join(child.cmdline()) else []
    return found


def models_of(replica):
    return descendants(replica, "netkiln.serve.python.worker")


def wait_for_replicas(cluster):
    """Two, each with the processes of its two Python models."""
    for _ in range(300):
        with suppress(psutil.NoSuchProcess):
            replicas = [each for each in descendants(cluster, "ray::ServeReplica") if len(models_of(each)) == 2]
            if len(replicas) == 2:
                return replicas
        time.sleep(1)
    raise AssertionError("the replicas did not start")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def addresses_in_use(cluster):
    hosts = set()
    for process in cluster.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
    return {host.removeprefix("::ffff:") for host in hosts}


def assert_the_client_passes(address):
    result = subprocess.run([sys.executable, CLIENT, "-u", address], capture_output=True, text=True, timeout=180)
    assert result.stdout.endswith("PASS\n"), result.stdout + result.stderr


def test_the_bls_client_passes_before_and_after_each_replica_is_killed(tmp_path):
    save_random(tmp_path / "chat", "llama", num_hidden_layers=1)
    save_tokenizer(tmp_path / "chat")
    (tmp_path / "texts/chat/1").mkdir(parents=True)
    chat = netkiln.text.load(tmp_path / "chat")
    chat.save(tmp_path / "texts/chat/1/model.kiln")
    with local_cluster(nodes=2) as (pid, variables):
        cluster, address = psutil.Process(pid), deploy(variables, tmp_path / "serve.yaml", tmp_path / "texts")
        replicas = wait_for_replicas(cluster)
        assert replicas[0].ppid() != replicas[1].ppid()  # each node has one
        wait_until(lambda: call(address, "GET", "/v2/health/ready")[0] == 200)
        assert_the_client_passes(address)
        with openai.OpenAI(base_url=f"http://{address}/v1", api_key="none") as client:
            asked = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 30}
            chunks = client.chat.completions.create(model="chat", stream=True, **asked)
            text = "".join(each.choices[0].delta.content or "" for each in chunks)
        assert text == chat.generate(asked["messages"], max_tokens=30)
        assert addresses_in_use(cluster) == {"127.0.0.1"}

        sequence = json_request([0] * 16, name="INPUT0", parameters={"sequence_id": 1, "sequence_start": True})
        for path, body in {"/v2/models/add/infer": sequence, "/v2/repository/models/add/unload": None}.items():
            status, text = call(address, "POST", path, body)
            assert status == 501 and json.loads(text)["error"].startswith("on a cluster")

        # After the second, only replicas that Ray has started anew can answer.
        for replica in replicas:
            models = models_of(replica)
            replica.kill()
            for _ in range(3):
                assert_the_client_passes(address)
            wait_until(lambda models=models: not any(map(is_alive, models)))
            wait_for_replicas(cluster)
        everything = cluster.children(recursive=True)
    wait_until(lambda: not any(map(is_alive, everything)))
