apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "carpool.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "carpool.selector" . | nindent 6 }}
