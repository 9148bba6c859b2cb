FROM ubuntu:24.04
RUN command -v curl || (apt-get update && apt-get install --yes curl)
