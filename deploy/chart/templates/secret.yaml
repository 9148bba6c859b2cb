{{- if not .Values.existingSecret }}
{{- $_ := required "set secrets.AENV_CATALOG to postgres://USER:PASSWORD@HOST/DATABASE, or set existingSecret" .Values.secrets.AENV_CATALOG }}
{{- $earlier := lookup "v1" "Secret" .Release.Namespace (include "aenv.name" .) | dig "data" "AENV_API_KEY" "" | b64dec }}
{{- $key := $earlier | default (printf "e2b_%s" (randBytes 32 | sha256sum | trunc 40)) }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "aenv.metadata" . | nindent 2 }}
stringData:
  {{- range $name, $value := merge (deepCopy .Values.secrets) (dict "AENV_API_KEY" $key) }}
  {{ $name | quote }}: {{ include "aenv.text" $value }}
  {{- end }}
{{- end }}
