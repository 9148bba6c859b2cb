# A cluster of two nodes on one machine, to try it out. docs/deploying.md says how.
name: aenv

x-node: &node
  image: aenv-server
  cap_add: [SYS_ADMIN, NET_ADMIN, SYS_PTRACE]
  security_opt: ["apparmor=unconfined", "seccomp=unconfined"]
  # On a host without KVM, leave that one out.
  devices: [/dev/fuse, /dev/net/tun, /dev/kvm]
  depends_on: [postgres, s3]
  restart: unless-stopped
  # A node stores its sandboxes before it stops.
  stop_grace_period: 10m

x-settings: &settings
  AENV_API_KEY: ${AENV_API_KEY:?choose a key, e2b_ and 40 hexadecimal digits}
  AENV_CATALOG: postgres://aenv@postgres/aenv
  PGPASSWORD: &password ${PASSWORD:?choose a password of 8 characters or more, for PostgreSQL and S3}
  AENV_STORE: s3://aenv/store
  AWS_ENDPOINT_URL: http://s3:9000
  AWS_ACCESS_KEY_ID: aenv
  AWS_SECRET_ACCESS_KEY: *password

services:
  one:
    <<: *node
    environment: { <<: *settings, AENV_NODE_NAME: one, AENV_ADVERTISE: "http://one:8080" }
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["one:/var/lib/aenv"]
  two:
    <<: *node
    environment: { <<: *settings, AENV_NODE_NAME: two, AENV_ADVERTISE: "http://two:8080" }
    ports: ["127.0.0.1:8081:8080"]
    volumes: ["two:/var/lib/aenv"]
  postgres:
    image: postgres:17
    environment: { POSTGRES_USER: aenv, POSTGRES_PASSWORD: *password }
    restart: unless-stopped
    volumes: ["postgres:/var/lib/postgresql/data"]
  s3:
    image: ${MINIO_IMAGE:-quay.io/minio/minio}
    entrypoint: [sh, -c, "mkdir -p /data/aenv && exec minio server --quiet /data"]
    environment: { MINIO_ROOT_USER: aenv, MINIO_ROOT_PASSWORD: *password, MINIO_UPDATE: "off" }
    restart: unless-stopped
    volumes: ["s3:/data"]

volumes: { one: {}, two: {}, postgres: {}, s3: {} }
