{{- define "carpool.name" -}}
{{ .Release.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "carpool.selector" -}}
app.kubernetes.io/name: carpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "carpool.metadata" -}}
name: {{ include "carpool.name" . | quote }}
labels:
  {{- include "carpool.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
