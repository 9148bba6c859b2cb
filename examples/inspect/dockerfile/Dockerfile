FROM ubuntu:24.04
WORKDIR /srv
COPY access.log .
