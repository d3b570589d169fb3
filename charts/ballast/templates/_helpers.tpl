{{/*
Objects have the fixed name "ballast", as the Lease and the state have. Helm then refuses a second
release in one namespace, which could only be a mistake.
*/}}

{{- define "ballast.selector" -}}
app.kubernetes.io/name: ballast
app.kubernetes.io/component: operator
{{- end }}

{{/* Takes the root and more labels. The selector wins, so that no value can orphan the pods. */}}
{{- define "ballast.labelsWith" -}}
{{- $root := first . }}
{{- $standard := dict
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_") }}
{{- $selector := include "ballast.selector" $root | fromYaml }}
{{- merge $selector (last . | default dict) ($root.Values.commonLabels | default dict) $standard | toYaml }}
{{- end }}

{{- define "ballast.labels" -}}
{{ include "ballast.labelsWith" (list . dict) }}
{{- end }}

{{- define "ballast.metadata" -}}
name: ballast
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "ballast.labels" . | nindent 2 }}
{{- end }}

{{- define "ballast.image" -}}
{{- with .Values.image }}
{{- if .digest }}{{ .repository }}@{{ .digest }}
{{- else }}{{ .repository }}:{{ .tag | default $.Chart.AppVersion }}
{{- end }}
{{- end }}
{{- end }}

{{/* The policy's spec, as YAML. --set gives a fraction as text, and only `load` has fractions. */}}
{{- define "ballast.spec" -}}
{{- $spec := .Values.policy.spec | default dict | deepCopy }}
{{- range $name, $value := $spec.load }}
{{- if kindIs "string" $value }}{{ $_ := set $spec.load $name (float64 $value) }}{{ end }}
{{- end }}
{{- /* It is spelt out, since an earlier CRD has stored its default of false in existing policies. */}}
{{- $moves := $spec.moves | default dict }}
{{- if not (hasKey $moves "nudge") }}{{ $_ := set $spec "moves" (set $moves "nudge" true) }}{{ end }}
{{- toYaml $spec }}
{{- end }}

{{/* What the policy asks for, as YAML. Rights and the notes follow it. */}}
{{- define "ballast.features" -}}
{{- $spec := include "ballast.spec" . | fromYaml }}
{{- $writes := ne (dig "mode" "Apply" $spec) "Observe" }}
writes: {{ $writes }}
patchesApplications: {{ and $writes (or $spec.moves.nudge (not (empty $spec.split))) }}
auto: {{ eq (dig "scaling" "mode" "Recommend" $spec) "Auto" }}
readsNodes: {{ not (empty (dig "weights" "nodeLabel" "" $spec)) }}
shards: {{ max .Values.rbac.maxShards (dig "shards" 0 $spec) (dig "scaling" "maxShards" 0 $spec) }}
{{- end }}

{{- define "ballast.subjects" -}}
- kind: ServiceAccount
  name: {{ .Values.serviceAccount.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
