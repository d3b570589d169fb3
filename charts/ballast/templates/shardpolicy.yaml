{{- if .Values.policy.create }}
apiVersion: ballast.dev/v1alpha1
kind: ShardPolicy
metadata:
  name: {{ .Values.policy.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
spec: {{- include "ballast.spec" . | nindent 2 }}
{{- end }}
