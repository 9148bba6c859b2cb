services:
  default:
    image: busybox:1.37
    command: sleep 3600
    init: true
  web:
    image: busybox:1.37
    command: sh -c 'head -c 8 /dev/urandom | md5sum | cut -c 1-32 > /tmp/token && exec httpd -f -h /tmp'
    init: true
    # Inspect waits for the services for retries × (interval + timeout).
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1/token
      interval: 15s
      timeout: 45s
      retries: 10
