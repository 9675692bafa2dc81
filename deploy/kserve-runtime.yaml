# For an InferenceService with `modelFormat: {name: carpool}`. Its storage must hold a carpool.toml.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: carpool
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /_carpool/metrics
  supportedModelFormats:
    - name: carpool
      autoSelect: true
  protocolVersions: [v1, v2]
  containers:
    - name: kserve-container
      image: carpool:0.1.0  # Your build of deploy/Dockerfile.
      args: [serve, /mnt/models/carpool.toml]
      env:
        # Together below the 30 s that a pod is given by default.
        - {name: CARPOOL_DRAIN_DELAY_MS, value: "5000"}
        - {name: CARPOOL_GRACE_MS, value: "20000"}
      ports:
        - {containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /_carpool/readyz, port: 8080}
        periodSeconds: 2
      resources:
        requests: {cpu: "1", memory: 1Gi}
        # Requests may hold a quarter of this memory (request_memory_bytes).
        limits: {cpu: "2", memory: 2Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
