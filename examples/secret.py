"""An agent inside a sandbox calls its model, and never holds the key.

    MODEL_API_KEY=… python examples/secret.py https://api.example.com/v1/chat/completions MODEL

The URL is any API in the style of OpenAI's. The sandbox is paused at the end, and its ID is printed.
"""

import os
import shlex
import sys
from urllib.parse import urlsplit

from e2b import ALL_TRAFFIC, Sandbox, Secret

AGENT = """
import json, subprocess, sys
from urllib.request import Request, urlopen

url, model = sys.argv[1:]
task = "Reply with one shell command, and nothing else. It must print the name of this system's kernel."
body = json.dumps({"model": model, "messages": [{"role": "user", "content": task}]}).encode()
headers = {"Content-Type": "application/json", "Authorization": "Bearer not-the-key"}
command = json.load(urlopen(Request(url, body, headers)))["choices"][0]["message"]["content"]
print("$", command, flush=True)
subprocess.run(command, shell=True)
"""


def main(url: str, model: str) -> None:
    host = str(urlsplit(url).hostname)
    store = Secret.update if Secret.exists("model-key") else Secret.create
    secret = store("model-key", os.environ["MODEL_API_KEY"])
    sandbox = Sandbox.create(
        network={
            "allow_out": [host],
            "deny_out": [ALL_TRAFFIC],
            "rules": {host: [{"transform": {"headers": {"Authorization": f"Bearer {Secret.fill(secret)}"}}}]},
        },
        timeout=600,
    )
    try:
        print(
            sandbox.commands.run(shlex.join(["python3", "-c", AGENT, url, model]), timeout=300).stdout, end=""
        )
    finally:
        sandbox.pause()
    print(sandbox.sandbox_id)


if __name__ == "__main__":
    main(*sys.argv[1:])
