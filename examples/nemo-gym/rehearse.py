"""Collects a rollout of tasks.jsonl, with a scripted model that runs one command and answers with its output.

python examples/nemo-gym/rehearse.py 'rm -v "$(ls -S | head -1)"'

This starts the servers of config.yaml itself. `gym env start` would also install an environment for each, and
start Ray, which none of them uses and which asks for the cloud's metadata even with its telemetry off.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from nemo_gym import PARENT_DIR
from nemo_gym.global_config import GlobalConfigDictParserConfig, get_global_config_dict
from nemo_gym.server_utils import HeadServer, ServerClient
from omegaconf import OmegaConf

HERE = Path(__file__).resolve().parent
SERVERS = {
    "largest_file": HERE / "app.py",
    "policy_model": PARENT_DIR / "responses_api_models/openai_model/app.py",
    "agent": PARENT_DIR / "responses_api_agents/simple_agent/app.py",
    "environment": PARENT_DIR / "environment_servers/legacy_agent/app.py",
}
[command] = sys.argv[1:]


class Model(BaseHTTPRequestHandler):
    """Answers as OpenAI's Responses API does."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["input"][-1]
        item: dict[str, object]
        if last.get("type") == "function_call_output":
            text = {"type": "output_text", "text": json.loads(last["output"]), "annotations": []}
            item = {"type": "message", "id": "answer", "role": "assistant", "content": [text]}
        else:
            arguments = json.dumps({"command": command})
            item = {"type": "function_call", "call_id": "call", "name": "shell", "arguments": arguments}
        reply = {"id": "reply", "object": "response", "created_at": 0, "model": "scripted", "output": [item]}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": False}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({**reply, **tools}).encode())


def start_servers(stack: contextlib.ExitStack, model_url: str) -> None:
    settings = {
        "config_paths": [str(HERE / "config.yaml")],
        "policy_base_url": model_url,
        "policy_api_key": "none",
        "policy_model_name": "scripted",
    }
    config = get_global_config_dict(
        GlobalConfigDictParserConfig(
            initial_global_config_dict=OmegaConf.create(settings),
            skip_load_from_cli=True,
            skip_load_from_dotenv=True,
        )
    )
    _, _, head = HeadServer.run_webserver()
    processes = {}
    for name, program in SERVERS.items():
        env = {**os.environ, "NEMO_GYM_CONFIG_DICT": OmegaConf.to_yaml(config), "NEMO_GYM_CONFIG_PATH": name}
        process = subprocess.Popen([sys.executable, program], env=env, stdout=sys.stderr)
        processes[name] = stack.enter_context(process)
        stack.callback(process.terminate)
    client = ServerClient(
        head_server_config=ServerClient.load_head_server_config(), global_config_dict=config
    )
    for name, process in processes.items():
        while client.poll_for_status(name) != "success":
            if process.poll() is not None:
                sys.exit(f"the server {name} exited")
            time.sleep(0.5)
    head.mark_ready()


model = HTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=model.serve_forever, daemon=True).start()
with tempfile.TemporaryDirectory() as outputs, contextlib.ExitStack() as stack:
    stack.enter_context(contextlib.redirect_stdout(sys.stderr))
    start_servers(stack, f"http://127.0.0.1:{model.server_port}/v1")
    gym, rollouts = Path(sys.executable).with_name("gym"), Path(outputs, "rollouts.jsonl")
    options = "--no-serve", "--agent", "agent", "--input", HERE / "tasks.jsonl", "--output", rollouts
    subprocess.run([gym, "eval", "run", *options], cwd=outputs, stdout=sys.stderr, check=True)
    rollout = json.loads(rollouts.read_text())
print("answer:", rollout["response"]["output"][-1]["content"][0]["text"].strip())
print("reward:", rollout["reward"])
