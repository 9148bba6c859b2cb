FROM python:3.11
WORKDIR /testbed
COPY median.py check_median.py ./
RUN git init --quiet && git add . && git -c user.name=task -c user.email=task@example.test commit --quiet --message=task
