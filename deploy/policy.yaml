# Rendered from charts/ballast by `make generate`.
apiVersion: ballast.dev/v1alpha1
kind: ShardPolicy
metadata:
  name: default
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
spec:
  moves:
    nudge: true
