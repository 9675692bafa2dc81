apiVersion: v1
kind: Service
metadata:
  {{- include "carpool.metadata" . | nindent 2 }}
spec:
  selector:
    {{- include "carpool.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.port }}, targetPort: http}
    {{- if .Values.grpc }}
    - {name: grpc, port: {{ .Values.grpcPort }}, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    {{- end }}
