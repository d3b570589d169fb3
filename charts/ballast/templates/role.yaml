{{- if .Values.rbac.create }}
{{- $features := include "ballast.features" . | fromYaml }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "ballast.metadata" . | nindent 2 }}
rules:
  - apiGroups: [ballast.dev]
    resources: [shardpolicies]
    verbs: [list, watch]
  - apiGroups: [ballast.dev]
    resources: [shardpolicies/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, watch{{ if $features.writes }}, patch{{ end }}]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [statefulsets, deployments]
    verbs: [list, watch]
  {{- if .Values.rbac.applicationsInAnyNamespace }}
  - apiGroups: [argoproj.io]
    resources: [appprojects]
    verbs: [list, watch]
  {{- else }}
  - apiGroups: [argoproj.io]
    resources: [applications]
    verbs: [list, watch{{ if $features.patchesApplications }}, patch{{ end }}]
  {{- end }}
  {{- if $features.auto }}
  - apiGroups: [argoproj.io]
    resources: [argocds]
    verbs: [list, watch]
  {{- end }}
  {{- if and $features.auto $features.writes }}
  {{- range $group, $resource := dict "apps" "statefulsets" "argoproj.io" "argocds" }}
  - apiGroups: [{{ $group }}]
    resources: [{{ $resource }}]
    verbs: [patch]
    {{- with $.Values.rbac.scalableNames }}
    resourceNames: {{ toJson . }}
    {{- end }}
  {{- end }}
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # RBAC cannot restrict create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, update]
    resourceNames: [ballast]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch, create]
  # By name, so that Ballast cannot edit argocd-cm or argocd-rbac-cm.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [update]
    resourceNames: [ballast-state, ballast-history]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [update, delete]
    resourceNames:
      - ballast-report
      {{- range until (int $features.shards) }}
      - ballast-shard-{{ . }}
      {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "ballast.metadata" . | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ballast
subjects: {{- include "ballast.subjects" . | nindent 2 }}
{{- end }}
