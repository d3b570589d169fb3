# Install one release into each Argo CD namespace. No value is required.

image:
  # No image is published. Build deploy/Dockerfile, push it, and name it here.
  repository: argocd-ballast
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:... It takes the place of the tag.
  digest: ""
  # Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
# Such as [{name: my-registry}].
imagePullSecrets: []

policy:
  # false: you apply the ShardPolicy yourself. Ballast's rights still follow policy.spec.
  create: true
  # The ShardPolicy's name.
  name: default
  # The ShardPolicy's whole spec (docs/reference/policy.md). It also decides which rights are granted.
  # Empty, it starts to move a lopsided fleet, 5 clusters a minute. `mode: Observe` moves none.
  spec: {}
  # spec:
  #   mode: Observe
  #   moves: {maxPerInterval: 2}
  #   scaling: {mode: Auto, minShards: 2, maxShards: 8}

admission:
  # Hold each cluster's shard in the API server, and give new clusters one (docs/guides/secret-managers.md).
  # It needs MutatingAdmissionPolicy: Kubernetes 1.36, or an earlier one with that turned on.
  enabled: false

rbac:
  # false: you grant the rights that docs/guides/security.md lists.
  create: true
  # Set it if Argo CD has application.namespaces. Applications are then read cluster-wide.
  applicationsInAnyNamespace: false
  # Ballast may update only ConfigMaps that its Role names: this many ballast-shard-<n>.
  # A higher policy.spec.shards or policy.spec.scaling.maxShards raises it.
  maxShards: 100
  # With scaling mode Auto, the StatefulSet or ArgoCD resource that may be patched, by name.
  # Empty means any in the namespace.
  scalableNames: []

serviceAccount:
  # false: the ServiceAccount exists already.
  create: true
  # The ServiceAccount's name.
  name: ballast
  # Added to the ServiceAccount.
  annotations: {}

# One leads; the others keep warm watches and take over.
replicas: 2
# docs/reference/limits.md says how to size the pod. There is no CPU limit, so that nothing throttles
# the renewal of the Lease.
resources:
  requests:
    cpu: 50m
    memory: 128Mi
  limits:
    memory: 384Mi
podDisruptionBudget:
  # It is left out with a single replica.
  enabled: true
  # A number or a percentage.
  maxUnavailable: 1

log:
  # debug, info, warning or error.
  level: info
  # text or json.
  format: text
# More flags for `ballast run` (docs/reference/commands.md), such as [--lease-seconds=30].
extraArgs: []
# More environment variables, as in a container's env.
extraEnv: []

service:
  # Serves /metrics and /v1/.
  port: 8080
  # A fixed address, for CoreDNS to forward to. Empty lets Kubernetes choose.
  clusterIP: ""
  # Added to the Service.
  annotations: {}

dns:
  # Serve the shards' weights as SRV records, over UDP and TCP (docs/reference/http-and-dns.md).
  enabled: false
  # The Service's port.
  port: 53
  # The zone that Ballast answers for.
  zone: ballast.internal
  # Multiplies SRV weights. Use 256 for HAProxy.
  weightScale: 1

networkPolicy:
  # Allow only what is listed here, in both directions.
  enabled: false
  # Who may reach HTTP and DNS, as NetworkPolicy peers. Empty means anyone.
  from: []
  # The API server's own addresses, as peers: see `kubectl get endpointslice kubernetes -n default`.
  # Empty means any address.
  apiServerPeers: []
  # The API server's ports.
  apiServerPorts: [443, 6443]
  # The controller pods' metrics.
  controllerMetricsPort: 8082
  # More egress rules.
  extraEgress: []

serviceMonitor:
  # Needs the Prometheus Operator's CRDs.
  enabled: false
  # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
  labels: {}
  # The time between scrapes.
  interval: 30s
  # As in a ServiceMonitor's endpoint.
  relabelings: []
  # As in a ServiceMonitor's endpoint.
  metricRelabelings: []

prometheusRule:
  # The alerts of docs/guides/runbooks.md, for this namespace. Needs the Prometheus Operator's CRDs.
  enabled: false
  # What your Prometheus selects by.
  labels: {}
  # Added to every alert, such as {team: platform}.
  alertLabels: {}
  # Alerts to leave out, by name.
  disabled: []
  # Where your copy of docs/guides/runbooks.md is served. With it, each alert gets a runbook_url.
  runbookUrl: ""

dashboard:
  # A ConfigMap for Grafana's sidecar. One copy serves every namespace.
  enabled: true
  # Where the sidecar looks. Empty means the release's namespace.
  namespace: ""
  # What the sidecar selects by.
  labels:
    grafana_dashboard: "1"
  # Such as {grafana_folder: Argo CD}.
  annotations: {}

# Added to every object, and to the pods.
commonLabels: {}
# Added to the pods.
podLabels: {}
# Added to the pods.
podAnnotations: {}
# As in a pod's spec.
priorityClassName: ""
# As in a pod's spec.
nodeSelector: {}
# As in a pod's spec.
tolerations: []
# As in a pod's spec.
affinity: {}
# Empty spreads the replicas over Nodes and zones, where there are several.
topologySpreadConstraints: []

# With securityContext, it meets the restricted Pod Security Standard.
# It names no user, since the image has one, and OpenShift chooses its own.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
# The container's.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
