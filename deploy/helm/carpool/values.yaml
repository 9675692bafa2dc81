image:
  name: carpool:0.1.0  # Your build of deploy/Dockerfile, with its tag.
  pullPolicy: IfNotPresent
  pullSecrets: []

# What follows `carpool serve`: targets, relative to /opt/ml/model, and flags.
args: ["--demo"]
# Any other options by name, as in {max_batch_size: 64}.
options: {}
env: []
# A volume to mount at /opt/ml/model, as in {persistentVolumeClaim: {claimName: models}}.
modelVolume: {}
# The name of a Secret whose entry `keys` has an API key on each line.
apiKeysSecret: ""

# Given an upstream container, the pod runs `carpool sidecar` in front of it instead of `carpool serve`.
sidecar:
  upstream: {}  # A container without its name, as in {image: ..., args: [...]}.
  upstreamPort: 8501
  args: []

port: 80
grpc: false  # Needs the grpc extra in the image.
grpcPort: 8081

replicas: 2
drainDelaySeconds: 5  # A leaving pod serves on for this long, while it is taken out of the Service.
graceSeconds: 25
maxUnavailable: 1  # In evictions.

# Needs carpool_queue_depth in the custom metrics API, as from prometheus-adapter.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  queueDepth: 32  # Waiting requests in the average pod.

# Requests may hold a quarter of the memory limit (request_memory_bytes). With no limit, that is a quarter of
# the node's memory, so set one that suits your model, as in limits: {memory: 2Gi}.
resources:
  requests: {cpu: "1", memory: 512Mi}
podAnnotations: {}
nodeSelector: {}
tolerations: []
