{{- if dig "scaling" "ceiling" 0 (.Values.policy.spec | default dict) }}
# Without Ballast, a ceiling leaves most new clusters with no owner. So this refuses an uninstall
# for as long as `ballast release` would. Helm shows the Job's name, and newer ones its log.
apiVersion: batch/v1
kind: Job
metadata:
  name: ballast-remove-the-ceiling-before-you-uninstall
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "ballast.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      serviceAccountName: {{ .Values.serviceAccount.name | quote }}
      automountServiceAccountToken: true
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: check
          image: {{ include "ballast.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [release, --dry-run]
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
      {{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
      {{- with get $.Values $field }}
      {{- dict $field . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
{{- end }}
