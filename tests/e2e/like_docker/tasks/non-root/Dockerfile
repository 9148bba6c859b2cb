FROM tasks
RUN useradd --create-home --uid 1000 agent
USER agent
WORKDIR /home/agent/work
COPY expected /tests/
RUN echo 3 1 2 > numbers
