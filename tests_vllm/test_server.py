import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import requests
import vllm_stand_ins as stand_ins

FILLER = "The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again. "
NEEDLE = "The secret number of the lighthouse is 48213. "
START_SECONDS = 600


@contextmanager
def server(model, settings, log):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1", "--port", str(port)]
    command += ["--worker-cls", stand_ins.WORKER, "--additional-config", json.dumps({"rdkv": settings})]
    command += ["--worker-extension-cls", "vllm_stand_ins.Extension", "--enforce-eager", "--dtype", "float32"]
    command += ["--compilation-config", '{"custom_ops": ["none"]}', "--max-model-len", "1024"]
    command += ["--max-num-batched-tokens", "256", "--max-num-seqs", "4", "--kv-cache-memory-bytes", str(1 << 28)]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-5000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGTERM)
        process.wait()


def test_a_needle_is_retrieved_through_the_http_server(smollm, tmp_path):
    question = f"{FILLER * 12}{NEEDLE}{FILLER * 12}\nWhat is the secret number of the lighthouse?"
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 20}
    client = requests.Session()
    client.trust_env = False  # no proxy
    log = tmp_path / "server.log"
    with server(smollm, {"budget": 0.2}, log) as address:
        for _ in range(2):  # prefix caching is on by default, and must not be used
            reply = client.post(f"{address}/v1/chat/completions", json=body, timeout=300).json()
            assert "48213" in reply["choices"][0]["message"]["content"]
        metrics = client.get(f"{address}/metrics", timeout=60).text
    assert "rdkv {'budget': 0.2}" in log.read_text()
    (hits,) = (line for line in metrics.splitlines() if line.startswith("vllm:prefix_cache_hits_total"))
    assert hits.endswith(" 0.0")
