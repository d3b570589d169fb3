{{- $features := include "ballast.features" . | fromYaml }}
{{- if and .Values.rbac.create (or .Values.rbac.applicationsInAnyNamespace $features.readsNodes) }}
{{- $name := printf "ballast-%s" .Release.Namespace }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
rules:
  {{- if .Values.rbac.applicationsInAnyNamespace }}
  - apiGroups: [argoproj.io]
    resources: [applications]
    verbs: [list, watch{{ if $features.patchesApplications }}, patch{{ end }}]
  {{- end }}
  {{- if $features.readsNodes }}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ $name }}
subjects: {{- include "ballast.subjects" . | nindent 2 }}
{{- end }}
