# A plain Prometheus rule file. The chart puts its own namespace into each selector.
# Gauges are taken by namespace, so that a change of leader does not restart a rule's `for`.
groups:
  - name: ballast
    rules:
      - alert: BallastDown
        expr: absent(ballast_leader{namespace="argocd"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Ballast pod is being scraped.
          description: >-
            No Ballast pod in {{ $labels.namespace }} answers Prometheus. Clusters keep their
            shards, but none is placed or repaired, and no other Ballast alert can fire.

      - alert: BallastNoLeader
        expr: max by (namespace) (ballast_leader{namespace="argocd"}) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No Ballast replica holds the Lease.
          description: >-
            No replica in {{ $labels.namespace }} leads, so no cluster is placed, repaired or moved.

      - alert: BallastStale
        expr: max by (namespace, pod) (ballast_report_stale{namespace="argocd"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A Ballast replica cannot see the fleet.
          description: >-
            {{ $labels.pod }} in {{ $labels.namespace }} has no current view from the API server.
            It writes nothing, and serves its last report.

      - alert: BallastNotReady
        expr: max by (namespace) (ballast_ready{namespace="argocd"}) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The ShardPolicy is not in force.
          description: >-
            Ballast in {{ $labels.namespace }} writes nothing. The ShardPolicy's Ready condition
            gives the cause and the remedy.

      - alert: BallastImbalanced
        # No move helps an oversized cluster or conflicting bounds, and Observe mode makes none.
        expr: >-
          max by (namespace) (ballast_balance_info{namespace="argocd",
          reason=~"MovesPending|ImmovableLoad|BoundOutOfReach"})
          unless on (namespace) ballast_observing{namespace="argocd"} == 1
        for: 2h
        labels: {severity: warning}
        annotations:
          summary: Argo CD's shards have been out of balance for two hours.
          description: >-
            In {{ $labels.namespace }}, moves stay pending or a shard stays over its bound. The
            ShardPolicy's Balanced condition says which.

      - alert: BallastClusterStalled
        expr: max by (namespace, name) (ballast_stalled_cluster_info{namespace="argocd"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Argo CD is not reconciling a cluster.
          description: >-
            In {{ $labels.namespace }}, no Application of cluster {{ $labels.name }} has been
            reconciled for three of Argo CD's periods. They may still show as Healthy and Synced.

      - alert: BallastHandoverOverdue
        expr: max by (namespace) (ballast_handovers_overdue{namespace="argocd"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A shard has not started work on a cluster that moved to it.
          description: >-
            Moves in {{ $labels.namespace }} that are unconfirmed past their deadline: {{ $value }}.

      - alert: BallastClusterMisclaimed
        expr: max by (namespace) (ballast_clusters_misclaimed{namespace="argocd"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A cluster has two owners, or none.
          description: >-
            Clusters in {{ $labels.namespace }} that do not have exactly one controller pod:
            {{ $value }}.

      - alert: BallastClusterContested
        # Ballast tries again for a cluster with no owner, and the gauge drops to 0 while it does.
        expr: >-
          max by (namespace) (max_over_time(ballast_clusters_contested{namespace="argocd"}[15m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Another tool keeps undoing a cluster's shard.
          description: >-
            Clusters in {{ $labels.namespace }} that Ballast has backed off from: {{ $value }}.
            An Event on each Secret names the tool and its remedy.

      - alert: BallastClusterQuarantined
        expr: >-
          max by (namespace) (ballast_clusters_held{namespace="argocd", reason="Quarantined"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A cluster seems to bring down each shard that it lands on.
          description: >-
            Clusters in {{ $labels.namespace }} that are held on a failing shard, to spare the
            others: {{ $value }}.

      - alert: BallastShardCritical
        expr: >-
          max by (namespace, shard) (ballast_shard_health{namespace="argocd", state="critical"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A controller shard is down.
          description: >-
            Shard {{ $labels.shard }} in {{ $labels.namespace }} has been unready for longer than
            the grace time. Its clusters are not reconciled until they have moved.

      - alert: BallastShardCrashLooping
        # It may be ready between crashes, and so never turn critical.
        expr: max by (namespace, shard) (ballast_shard_crash_looping{namespace="argocd"}) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A controller pod is in a crash loop.
          description: >-
            Shard {{ $labels.shard }} in {{ $labels.namespace }} crashes again and again, most often
            for lack of memory. Each restart builds its clusters' caches anew, and they wait for that.

      - alert: BallastMemoryMissing
        # An estimate alone raises no problem, unless it keeps a cluster from moving.
        expr: >-
          max by (namespace) (ballast_memory_missing_bytes{namespace="argocd"}) > 0
          and on (namespace) ballast_problems{namespace="argocd", reason=~"NoRoom|OverCapacity"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The controller pods lack memory for their clusters.
          description: >-
            In {{ $labels.namespace }}, the pods lack {{ $value | humanize1024 }}B of capacity. A
            pod stays past its capacity, or a cluster that must move has nowhere to go. Raise the
            controller's memory limit, or add shards.

      - alert: BallastPeakNearLimit
        expr: >-
          max by (namespace, shard) (ballast_shard_memory_peak_bytes{namespace="argocd"})
          / max by (namespace, shard) (ballast_shard_memory_limit_bytes{namespace="argocd"}) > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A controller pod has come close to its memory limit.
          description: >-
            The peak of shard {{ $labels.shard }} in {{ $labels.namespace }} is
            {{ $value | humanizePercentage }} of its memory limit, so the next burst of syncs may
            kill it. `ballast plan` names the limit that it needs.

      - alert: BallastFrozen
        expr: max by (namespace) (ballast_frozen{namespace="argocd"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Half or more of the controller shards are down.
          description: >-
            Ballast in {{ $labels.namespace }} has frozen its moves, since the load of the failed
            shards would bring down the rest. Their clusters are not reconciled.

      - alert: BallastWritesRefused
        expr: >-
          sum by (namespace)
          (ballast_problems{namespace="argocd", reason=~
          "WriteRefused|ResizeRefused|PublishRefused|NudgeRefused"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The API server refuses Ballast's writes.
          description: >-
            In {{ $labels.namespace }}, one of Ballast's writes keeps being refused, most
            likely by RBAC, a quota or an admission policy.

      - alert: BallastResizeStuck
        expr: max by (namespace) (ballast_resize_info{namespace="argocd", reason="RolloutStuck"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A resize of the application controller is stuck.
          description: >-
            In {{ $labels.namespace }}, the rollout to a new shard count makes no progress, and no
            other resize starts.

      - alert: BallastResizeReverted
        expr: max by (namespace) (ballast_resize_info{namespace="argocd", reason="Reverted"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A resize of the application controller was reverted.
          description: >-
            In {{ $labels.namespace }}, Helm or Git put the old shard count back, and Ballast has
            stopped resizing.

      - alert: BallastMisconfigured
        expr: >-
          max by (namespace, reason) (ballast_problems{namespace="argocd", reason=~
          "AllDraining|CeilingRefused|DuplicatePolicy|NoSuchShard|OutdatedCRD|ReplicaMismatch|RestartNeeded|RolloutStuck"})
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Ballast or the application controller is set up wrongly.
          description: >-
            Ballast in {{ $labels.namespace }} reports {{ $labels.reason }}. The ShardPolicy's
            status.problems gives the remedy.
