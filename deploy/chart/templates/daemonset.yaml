{{- $usesUblk := get (.Values.env | default dict) "AENV_DISK_EXPORT" | toString | lower | eq "ublk" -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "aenv.metadata" . | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "aenv.selector" . | nindent 6 }}
  # Two pods cannot share a home, and the others must have room for what one drains.
  updateStrategy:
    rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
  template:
    metadata:
      labels:
        {{- include "aenv.selector" . | nindent 8 }}
      annotations:
        checksum/secrets: {{ toJson .Values.secrets | sha256sum | quote }}
    spec:
      terminationGracePeriodSeconds: {{ int .Values.drainSeconds }}
      automountServiceAccountToken: false
      # A Service's variables would look like the server's own.
      enableServiceLinks: false
      serviceAccountName: {{ .Values.serviceAccountName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      containers:
        - name: aenv
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          securityContext: { privileged: true }
          ports:
            - { name: api, containerPort: 8080 }
          envFrom:
            - secretRef:
                name: {{ .Values.existingSecret | default (include "aenv.name" .) | quote }}
          env:
            - name: AENV_NODE_NAME
              valueFrom: { fieldRef: { fieldPath: spec.nodeName } }
            - name: POD_IP
              valueFrom: { fieldRef: { fieldPath: status.podIP } }
            - name: AENV_ADVERTISE
              value: {{ include "aenv.scheme" . }}://$(POD_IP):8080
            - name: AENV_STORE
              value: {{ required "set store to s3://BUCKET/PREFIX" .Values.store | quote }}
            {{- if or .Values.domain .Values.tlsSecret }}
            - name: AENV_DOMAIN
              value: {{ required "TLS needs a domain: set domain" .Values.domain | quote }}
            {{- end }}
            {{- if .Values.tlsSecret }}
            - { name: AENV_TLS_CERT, value: /etc/aenv/tls/tls.crt }
            - { name: AENV_TLS_KEY, value: /etc/aenv/tls/tls.key }
            {{- end }}
            {{- if .Values.caConfigMap }}
            - { name: SSL_CERT_DIR, value: "/etc/ssl/certs:/etc/aenv/ca" }
            {{- end }}
            {{- if .Values.registrySecret }}
            - { name: AENV_DOCKER_CONFIG, value: /etc/aenv/docker }
            {{- end }}
            {{- range $name, $value := .Values.env }}
            - name: {{ $name | quote }}
              value: {{ include "aenv.text" $value | replace "$" "$$" }}
            {{- end }}
          startupProbe:
            {{- include "aenv.health" . | nindent 12 }}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            {{- include "aenv.health" . | nindent 12 }}
          # Patient, because the VMs die with the container.
          livenessProbe:
            {{- include "aenv.health" . | nindent 12 }}
            failureThreshold: 30
          lifecycle:
            preStop:
              exec:
                command: [aenv, node, drain, self]
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - { name: home, mountPath: /var/lib/aenv }
            {{- if $usesUblk }}
            # ublk's devices appear after the container has started.
            - { name: devices, mountPath: /dev }
            # The server adds a rule that keeps the machine's udev from reading them.
            - { name: udev-rules, mountPath: /run/udev/rules.d }
            {{- end }}
            {{- if .Values.tlsSecret }}
            - { name: tls, mountPath: /etc/aenv/tls, readOnly: true }
            {{- end }}
            {{- if .Values.caConfigMap }}
            - { name: ca, mountPath: /etc/aenv/ca, readOnly: true }
            {{- end }}
            {{- if .Values.registrySecret }}
            - { name: logins, mountPath: /etc/aenv/docker, readOnly: true }
            {{- end }}
          # With ublk, the default is a file that the kubelet would make in the machine's /dev.
          terminationMessagePath: /run/termination-log
          terminationMessagePolicy: FallbackToLogsOnError
      volumes:
        - name: home
          hostPath: { path: {{ .Values.home | quote }}, type: DirectoryOrCreate }
        {{- if $usesUblk }}
        - name: devices
          hostPath: { path: /dev }
        - name: udev-rules
          hostPath: { path: /run/udev/rules.d, type: DirectoryOrCreate }
        {{- end }}
        {{- with .Values.tlsSecret }}
        - name: tls
          secret: { secretName: {{ quote . }} }
        {{- end }}
        {{- with .Values.caConfigMap }}
        - name: ca
          configMap: { name: {{ quote . }} }
        {{- end }}
        {{- with .Values.registrySecret }}
        - name: logins
          secret: { secretName: {{ quote . }}, items: [{ key: .dockerconfigjson, path: config.json }] }
        {{- end }}
