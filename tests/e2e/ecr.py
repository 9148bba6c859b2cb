"""A stand-in for the API of Amazon's registry. It checks signatures as AWS documents them."""

import base64
import contextlib
import hashlib
import hmac
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def signature(secret, scope, request, names, body):
    headers = "".join(f"{name}:{request.headers[name]}\n" for name in names.split(";"))
    canonical = "\n".join(["POST", request.path, "", headers, names, hashlib.sha256(body).hexdigest()])
    digest = hashlib.sha256(canonical.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in *scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['X-Amz-Date']}\n{scope}\n{digest}":
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


@contextlib.contextmanager
def serving(secret, login):
    """`login` gives the registry's present one."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            pattern = (
                r"Credential=\w+/(\d+/eu-west-1/ecr/aws4_request), ?SignedHeaders=(\S+), ?Signature=(\w+)"
            )
            scope, names, given = re.search(pattern, self.headers["Authorization"]).groups()
            assert self.headers["X-Amz-Target"].endswith(".GetAuthorizationToken")
            status, reply = 400, {"__type": "InvalidSignatureException", "message": "the signature is wrong"}
            if given == signature(secret, scope, self, names, body):
                token = base64.b64encode(login().encode()).decode()
                status, reply = 200, {"authorizationData": [{"authorizationToken": token}]}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
