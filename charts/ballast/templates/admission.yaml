{{- if .Values.admission.enabled }}
{{- $apiVersion := "" }}
{{- range list "v1alpha1" "v1beta1" "v1" }}
{{- $candidate := printf "admissionregistration.k8s.io/%s" . }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/MutatingAdmissionPolicy" $candidate) }}
{{- $apiVersion = $candidate }}
{{- end }}
{{- end }}
{{- if not $apiVersion }}
{{- fail "admission.enabled needs MutatingAdmissionPolicy, which this API server does not serve. Use Kubernetes 1.36 or later, turn that feature on (docs/guides/secret-managers.md), or set admission.enabled=false. With helm template, add --api-versions admissionregistration.k8s.io/v1/MutatingAdmissionPolicy." }}
{{- end }}
{{- $name := printf "ballast-%s" .Release.Namespace }}
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
spec: {{- .Files.Get "files/admission.yaml" | nindent 2 }}
---
apiVersion: {{ $apiVersion }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  paramRef:
    namespace: {{ .Release.Namespace | quote }}
    selector: {}
    parameterNotFoundAction: Allow
  matchResources:
    namespaceSelector:
      matchLabels:
        kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ballast-admission
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
data:
  about: This tells Ballast that the MutatingAdmissionPolicy {{ $name }} is installed.
{{- end }}
