{{- $sidecar := .Values.sidecar.upstream }}
{{- if and $sidecar .Values.grpc }}{{ fail "a sidecar does not serve gRPC" }}{{ end }}
{{- if and $sidecar (eq (int .Values.sidecar.upstreamPort) 8080) }}
{{- fail "sidecar.upstreamPort cannot be 8080, where Carpool listens" }}
{{- end }}
{{- $own := dict "host" "0.0.0.0" "port" 8080 }}
{{- $_ := set $own "drain_delay_ms" (mulf .Values.drainDelaySeconds 1000) }}
{{- $_ := set $own "grace_ms" (mulf .Values.graceSeconds 1000) }}
{{- if .Values.grpc }}{{ $_ := set $own "grpc_port" 8081 }}{{ end }}
{{- if .Values.apiKeysSecret }}{{ $_ := set $own "api_keys_file" "/etc/carpool/keys" }}{{ end }}
{{- range $name, $_ := .Values.options }}
{{- if and (hasKey $own $name) (ne $name "host") }}
{{- fail (printf "options.%s is set by the chart, from its other values" $name) }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "carpool.metadata" . | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "carpool.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "carpool.selector" . | nindent 8 }}
      annotations:
        {{- $scrape := dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080" "prometheus.io/path" "/_carpool/metrics" }}
        {{- toYaml (mergeOverwrite $scrape .Values.podAnnotations) | nindent 8 }}
    spec:
      # Ten seconds more than the drain, to flush replies and stop the workers.
      terminationGracePeriodSeconds: {{ addf .Values.drainDelaySeconds .Values.graceSeconds 10 | ceil | int }}
      enableServiceLinks: false
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if $sidecar }}
      # Kubernetes stops such a container only after Carpool has drained.
      initContainers:
        - {{- toYaml (merge (dict "name" "upstream" "restartPolicy" "Always") $sidecar) | nindent 10 }}
      {{- end }}
      containers:
        - name: carpool
          image: {{ .Values.image.name | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- if $sidecar }}
          {{- $upstream := printf "--upstream=http://127.0.0.1:%d" (int .Values.sidecar.upstreamPort) }}
          args: {{ concat (list "sidecar" $upstream) .Values.sidecar.args | toJson }}
          {{- else }}
          args: {{ concat (list "serve") .Values.args | toJson }}
          {{- end }}
          env:
            {{- range $name, $value := mergeOverwrite $own .Values.options }}
            - name: CARPOOL_{{ upper $name }}
              value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            {{- if .Values.grpc }}
            - {name: grpc, containerPort: 8081}
            {{- end }}
          startupProbe:
            httpGet: {path: /_carpool/healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30  # The port opens before the models load.
          readinessProbe:
            httpGet: {path: /_carpool/readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /_carpool/healthz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.modelVolume }}
            - {name: models, mountPath: /opt/ml/model, readOnly: true}
            {{- end }}
            {{- if .Values.apiKeysSecret }}
            - {name: keys, mountPath: /etc/carpool, readOnly: true}
            {{- end }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- with .Values.modelVolume }}
        - {{ merge (dict "name" "models") . | toJson }}
        {{- end }}
        {{- with .Values.apiKeysSecret }}
        - {name: keys, secret: {secretName: {{ quote . }}}}
        {{- end }}
