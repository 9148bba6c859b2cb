FROM tasks
RUN python3 -m venv --without-pip --system-site-packages /opt/venv
ENV VIRTUAL_ENV=/opt/venv
ENV PATH="$VIRTUAL_ENV/bin:$PATH"
RUN echo 'RATE = 20' > "$(python -c 'import site; print(site.getsitepackages()[0])')/rates.py"
WORKDIR /testbed
RUN printf 'from rates import RATE\ndef gross(net):\n    return net + net // RATE\n' > tax.py
RUN echo 'import sys, tax\ndef test_gross():\n    assert tax.gross(100) == 120\ndef test_venv():\n    assert sys.prefix == "/opt/venv"' > test_tax.py
