r"""Runs vf-eval on dedupe.py, with a scripted model that runs one command and answers with its output.

python examples/verifiers/rehearse.py ADDRESS "awk '!seen[\$0]++' guests.txt >new; mv new guests.txt"

verifiers' agent runs inside the sandbox, and sends its model calls to vf-eval. ADDRESS is an address of this
machine that the server lets sandboxes reach: `aenv serve --open-range ADDRESS`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

address, command = sys.argv[1:]


class Model(BaseHTTPRequestHandler):
    """Streams a chat completion, as OpenAI's API does."""

    def do_POST(self) -> None:
        last = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]
        if last["role"] == "tool":
            choice = {"delta": {"role": "assistant", "content": last["content"]}, "finish_reason": "stop"}
        else:
            function = {"name": "bash", "arguments": json.dumps({"command": command})}
            call = {"index": 0, "id": "call", "type": "function", "function": function}
            choice = {"delta": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "tool_calls"}
        chunk = {"id": "reply", "object": "chat.completion.chunk", "created": 0, "model": "scripted"}
        event = json.dumps({**chunk, "choices": [{"index": 0, **choice}]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {event}\n\ndata: [DONE]\n\n".encode())


model = HTTPServer(("127.0.0.1", 0), Model)
threading.Thread(target=model.serve_forever, daemon=True).start()
with socket.create_server(("", 0)) as unused:
    port = unused.getsockname()[1]

options = f"""
    --model scripted --client.base-url http://127.0.0.1:{model.server_port}/v1 --client.api-key-var NO_KEY
    --env.agent.harness.id bash --env.agent.runtime.type e2b --env.agent.runtime.cpu 1
    --env.interception.type server --env.interception.tunnel.type custom
    --env.interception.tunnel.url http://{address}:{port} --env.interception.tunnel.port {port}
    --no-push --no-rich
"""
with tempfile.TemporaryDirectory() as outputs:
    output = subprocess.check_output(
        [Path(sys.executable).with_name("vf-eval"), "dedupe", *options.split(), "--output-dir", outputs],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
    )
trace = json.loads(output)
if not trace["ok"]:
    sys.exit(f"the rollout failed: {trace['errors']}")
print("answer:", trace["nodes"][-1]["message"]["content"].strip())
print("reward:", trace["rewards"]["deduplicated"]["score"])
