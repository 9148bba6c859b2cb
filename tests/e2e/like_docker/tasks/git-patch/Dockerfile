FROM tasks
SHELL ["/bin/bash", "-c"]
RUN python3 -m venv --without-pip /opt/testbed && echo "source /opt/testbed/bin/activate" >> ~/.bashrc
WORKDIR /testbed
RUN source /opt/testbed/bin/activate && echo -e 'def mean(xs):\n    return sum(xs) // len(xs)' > stats.py \
    && python -B -c 'import stats'
RUN git init -q && git add . && git -c user.name=test -c user.email=test@example.test commit -qm start
