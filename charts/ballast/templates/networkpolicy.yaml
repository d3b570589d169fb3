{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "ballast.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "ballast.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports:
        - {port: 8080, protocol: TCP}
        {{- if .Values.dns.enabled }}
        - {port: 8053, protocol: UDP}
        - {port: 8053, protocol: TCP}
        {{- end }}
      {{- with .Values.networkPolicy.from }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
  egress:
    # Ballast reaches the API server and the pods by address, so it needs no DNS.
    - ports:
        {{- range .Values.networkPolicy.apiServerPorts }}
        - {port: {{ . }}, protocol: TCP}
        {{- end }}
      {{- with .Values.networkPolicy.apiServerPeers }}
      to: {{- toYaml . | nindent 8 }}
      {{- end }}
    # Any pod of this namespace, since each way to install Argo CD labels the controller differently.
    - ports:
        - {port: {{ .Values.networkPolicy.controllerMetricsPort }}, protocol: TCP}
      to:
        - podSelector: {}
    {{- with .Values.networkPolicy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
