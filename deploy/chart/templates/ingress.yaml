{{- if .Values.ingress.enabled }}
{{- $domain := required "an Ingress needs a domain: set domain" .Values.domain }}
{{- /* It covers api.DOMAIN, and every guest's ports. */}}
{{- $hosts := printf "*.%s" (splitList ":" $domain | first | lower) }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "aenv.metadata" . | nindent 2 }}
  annotations: {{ toJson .Values.ingress.annotations }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls:
    - { hosts: [{{ quote $hosts }}], secretName: {{ quote . }} }
  {{- end }}
  rules:
    - host: {{ quote $hosts }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: { name: {{ include "aenv.name" . | quote }}, port: { name: api } }
{{- end }}
