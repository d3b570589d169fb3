apiVersion: v1
kind: Service
metadata:
  {{- include "ballast.metadata" . | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- with .Values.service.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector: {{- include "ballast.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: http
      protocol: TCP
    {{- /* Even with DNS off: a client-side apply cannot add two ports of one number later. */}}
    - name: dns
      port: {{ .Values.dns.port }}
      targetPort: dns
      protocol: UDP
    - name: dns-tcp
      port: {{ .Values.dns.port }}
      targetPort: dns-tcp
      protocol: TCP
