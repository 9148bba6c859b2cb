{{- define "aenv.name" -}}
{{ contains "aenv" .Release.Name | ternary .Release.Name (printf "%s-aenv" .Release.Name) }}
{{- end }}

{{- define "aenv.selector" -}}
app.kubernetes.io/name: aenv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "aenv.metadata" -}}
name: {{ include "aenv.name" . | quote }}
labels:
  {{- include "aenv.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "aenv.scheme" -}}
{{ empty .Values.tlsSecret | ternary "http" "https" }}
{{- end }}

{{- define "aenv.health" -}}
httpGet: { path: /health, port: api, scheme: {{ include "aenv.scheme" . | upper }} }
timeoutSeconds: 5
{{- end }}

{{/* YAML reads a large whole number as a float, which would print with an exponent. */}}
{{- define "aenv.text" -}}
{{ kindIs "string" . | ternary . (toJson .) | quote }}
{{- end }}
