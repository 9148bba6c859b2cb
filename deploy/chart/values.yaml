image:
  # Build it from the Dockerfile, and push it to where the nodes can pull it.
  repository: aenv-server
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# s3://BUCKET/PREFIX. Required.
store: ""
# Guests' ports are at PORT-ID.DOMAIN. TLS and the Ingress need it.
domain: ""
# More of the server's variables, such as AWS_REGION, AWS_ENDPOINT_URL or AENV_CACHE_SIZE.
# Disks go over FUSE. With `AENV_DISK_EXPORT: ublk` here, pods also mount the machine's /dev and udev's rules.
env: {}

# Variables that go into a Secret. AENV_CATALOG is required. AENV_API_KEY is generated unless it is given.
secrets: {}
# Or the name of a Secret of yours that has both, and any AWS_* login.
existingSecret: ""
# A Secret of type kubernetes.io/tls that covers *.DOMAIN. With it, nodes take only TLS, from each other too.
tlsSecret: ""
# A ConfigMap of PEM certificates to trust besides the usual ones, as for a private store or registry. It is at /etc/aenv/ca.
caConfigMap: ""
# A Secret of type kubernetes.io/dockerconfigjson. Every project's pulls may use its logins.
registrySecret: ""

# Each node's home on its machine. It holds what is not yet in the store, so it must outlive the pod.
home: /var/lib/aenv
# How long a pod has to move its sandboxes away. Those that are left then are lost.
drainSeconds: 1800

service:
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Allow large bodies, long streams and WebSockets here, and turn buffering off.
  annotations: {}
  tlsSecret: ""

serviceAccountName: ""
# A memory limit bounds all of a node's VMs together.
resources: {}
nodeSelector:
  kubernetes.io/arch: amd64
tolerations: []
