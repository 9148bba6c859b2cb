"""Certificates as people make them for their own servers."""

import ssl
import subprocess


def certificate(directory, name, *options):
    """Returns the files of a new certificate and its key. Without options, it is its own authority."""
    files = directory / f"{name}.pem", directory / f"{name}.key"
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    command = [*new, "-days", "2", "-subj", f"/CN={name}", "-out", files[0], "-keyout", files[1], *options]
    subprocess.run(command, check=True, capture_output=True)
    return files


def self_signed(directory, name, host):
    """For a server. OpenSSL marks it as an authority all the same."""
    return certificate(directory, name, "-addext", f"subjectAltName={host}")


def serving(files, clients=None):
    """With `clients`, only that certificate gets in."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*files)
    if clients:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(clients)
    return context
