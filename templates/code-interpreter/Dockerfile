# code-interpreter-v1, the default template of E2B's code interpreter SDKs. `aenv template code-interpreter` builds it.
# BASE is Debian or Ubuntu with Python 3.11 or later, and the account `user` with sudo.
ARG BASE=base
FROM $BASE

USER root
RUN python3 -c 'import ensurepip' 2>/dev/null || { \
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends python3-venv \
        && apt-get clean && rm -rf /var/lib/apt/lists/*; }
# Commands run in login shells, which reset PATH. With this, their `pip install` reaches the kernels.
RUN echo 'PATH=/opt/venv/bin:$PATH' >/etc/profile.d/venv.sh && install -d -o user -g user /opt/venv
ENV PATH=/opt/venv/bin:$PATH

USER user
COPY requirements.txt /opt/code-interpreter/
RUN python3 -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir --no-compile --disable-pip-version-check \
        --requirement /opt/code-interpreter/requirements.txt

USER root
COPY context.py kernel.py languages.py server.py /opt/code-interpreter/
# The server starts before its sandbox exists, so it reads the sandbox's variables from the agent's file.
RUN printf '%s\n' '#!/bin/sh -e' 'sudo chown user /dev/environ' \
        'exec /opt/venv/bin/python /opt/code-interpreter/server.py' >/opt/code-interpreter/start \
    && chmod 755 /opt/code-interpreter/start

USER user
WORKDIR /home/user
CMD ["/opt/code-interpreter/start"]
