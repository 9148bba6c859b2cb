services:
  main:
    depends_on:
      store: {condition: service_healthy}
  store:
    image: python:3.11
    command: python3 /store.py
    init: true
    volumes: ["./store.py:/store.py:ro"]
    healthcheck:
      test: curl --fail --silent http://127.0.0.1/stock
      interval: 2s
      timeout: 60s
      retries: 100
