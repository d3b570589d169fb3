apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: shardpolicies.ballast.dev
  annotations:
    argocd.argoproj.io/sync-wave: '-1'
spec:
  group: ballast.dev
  scope: Namespaced
  names:
    kind: ShardPolicy
    listKind: ShardPolicyList
    plural: shardpolicies
    singular: shardpolicy
    categories:
    - ballast
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
      scale:
        specReplicasPath: .spec.scaling.shards
        statusReplicasPath: .status.shards
        labelSelectorPath: .status.selector
    additionalPrinterColumns:
    - name: Mode
      type: string
      jsonPath: .status.mode
    - name: Ready
      type: string
      jsonPath: .status.conditions[?(@.type=="Ready")].status
    - name: Balanced
      type: string
      jsonPath: .status.conditions[?(@.type=="Balanced")].status
    - name: Degraded
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].status
    - name: Shards
      type: integer
      jsonPath: .status.shards
    - name: Clusters
      type: integer
      jsonPath: .status.clusters
    - name: Apps
      type: integer
      jsonPath: .status.applications
    - name: Peak%
      type: integer
      jsonPath: .status.peakLoadPercent
    - name: Pending
      type: integer
      jsonPath: .status.pendingMoves
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
    - name: Recommended
      type: integer
      jsonPath: .status.recommendedShards
      priority: 1
    - name: Status
      type: string
      jsonPath: .status.conditions[?(@.type=="Degraded")].message
      priority: 1
    schema:
      openAPIV3Schema:
        description: How Ballast assigns Argo CD's clusters to shards. One to a namespace.
        type: object
        properties:
          apiVersion:
            description: The version of this schema.
            type: string
          kind:
            description: Always ShardPolicy.
            type: string
          metadata:
            type: object
          spec:
            description: What Ballast should do. Leave a field out to get its default.
            default: {}
            type: object
            properties:
              mode:
                description: Apply sets data.shard. Observe publishes and writes no
                  Secret.
                type: string
                enum:
                - Apply
                - Observe
                default: Apply
              suspend:
                description: Write no Secret, repairs included, and resize nothing.
                type: boolean
                default: false
              shards:
                description: The shard count, only where it cannot be discovered.
                type: integer
                minimum: 1
                maximum: 1000
              maxLoadPercent:
                description: The most that a shard should carry, where its fair share
                  is 100.
                type: integer
                minimum: 100
                maximum: 1000
                default: 110
              adoptExisting:
                description: Treat hand-set data.shard values as a starting point,
                  not as pins.
                type: boolean
                default: false
              moves:
                description: The pace of moves.
                type: object
                properties:
                  maxPerInterval:
                    description: Most moves in any one interval. Repairs and first
                      placements are not counted, so 0 allows only those.
                    type: integer
                    minimum: 0
                    maximum: 10000
                    default: 5
                  intervalSeconds:
                    description: Length of the budget's sliding window.
                    type: integer
                    minimum: 1
                    maximum: 31536000
                    default: 60
                  cooldownSeconds:
                    description: Time before the same cluster may move again.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 600
                  settleSeconds:
                    description: Wait before rebalancing, after a new count, a shard's
                      return or a departure. 0 also lifts the wait for an imbalance
                      to last.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 60
                  syncWaitSeconds:
                    description: Longest that a resize, or a move that is due, waits
                      for running syncs.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 600
                  rolloutWaitSeconds:
                    description: A controller rollout with no progress for this long
                      counts as stuck.
                    type: integer
                    minimum: 1
                    maximum: 31536000
                    default: 900
                  confirmSeconds:
                    description: A handover that is still unconfirmed after this long
                      is overdue.
                    type: integer
                    minimum: 1
                    maximum: 31536000
                    default: 600
                  nudge:
                    description: When a cluster changes pods, refresh its Applications,
                      so that the new pod starts.
                    type: boolean
                    default: true
                  pinsPerSecond:
                    description: Most clusters whose present shard is recorded in
                      their Secrets each second.
                    type: integer
                    minimum: 1
                    maximum: 1000
                    default: 10
                default: {}
              rebalance:
                description: Gates for the moves that only balance, and for resizes
                  to a recommendation.
                type: object
                properties:
                  approval:
                    description: With Manual, only an approved plan runs.
                    type: string
                    enum:
                    - Automatic
                    - Manual
                    default: Automatic
                  approved:
                    description: The ID of the plan that may run.
                    type: string
                    maxLength: 64
                  windows:
                    description: When a plan may run. Without any, at any time.
                    type: array
                    maxItems: 20
                    items:
                      type: object
                      required:
                      - schedule
                      - duration
                      properties:
                        schedule:
                          description: When it begins, as cron's minute, hour, day,
                            month and weekday.
                          type: string
                          pattern: ^ *([^ ]+ +){4}[^ ]+ *$
                          maxLength: 200
                        duration:
                          description: How long it lasts, such as 1h30m.
                          type: string
                          pattern: ^([0-9]{1,4}([.][0-9]{1,3})?[hms]){1,3}$
                        timeZone:
                          description: The schedule's, such as Europe/Berlin.
                          type: string
                          maxLength: 64
                          default: UTC
                        kind:
                          description: A deny window overrules any allow window.
                          type: string
                          enum:
                          - allow
                          - deny
                          default: allow
                default: {}
              health:
                description: When a shard is warning or critical.
                type: object
                properties:
                  graceSeconds:
                    description: How long a shard's pod may be unready before the
                      shard turns critical.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 300
                  dwellSeconds:
                    description: How long a shard is warning before it sheds.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 300
                  crashMemorySeconds:
                    description: How long a crash or an out-of-memory kill keeps a
                      shard warning.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 600
                  probe:
                    description: The active probe, and the scrape that measures load.
                    type: object
                    properties:
                      enabled:
                        description: Read each controller pod's metrics. A failing
                          probe gives warning at most.
                        type: boolean
                        default: false
                      path:
                        description: The path of the pod's metrics.
                        type: string
                        pattern: ^/[A-Za-z0-9._/-]*$
                        maxLength: 200
                        default: /metrics
                      intervalSeconds:
                        description: Time between two scrapes of a pod.
                        type: integer
                        minimum: 1
                        maximum: 31536000
                        default: 30
                      timeoutSeconds:
                        description: Deadline for one scrape.
                        type: integer
                        minimum: 1
                        maximum: 300
                        default: 10
                      failureThreshold:
                        description: Failed scrapes in a row that make a shard warning.
                        type: integer
                        minimum: 1
                        maximum: 100
                        default: 3
                    x-kubernetes-validations:
                    - rule: '!has(self.path) || !self.path.contains(''healthz'')'
                      message: 'Argo CD''s /healthz says nothing, and writes in dynamic
                        mode: use /metrics'
                    default: {}
                default: {}
              weights:
                description: What a shard can take, by its health.
                type: object
                properties:
                  passing:
                    description: Weight of a passing shard.
                    type: integer
                    minimum: 1
                    maximum: 65535
                    default: 10
                  warning:
                    description: Weight of a warning shard. 0 takes nothing and keeps
                      what it has.
                    type: integer
                    minimum: 0
                    maximum: 65535
                    default: 5
                  nodeLabel:
                    description: A Node label whose number multiplies the weight of
                      the shard on that Node.
                    type: string
                    pattern: ^([a-z0-9]([a-z0-9-]*[a-z0-9])?([.][a-z0-9]([a-z0-9-]*[a-z0-9])?)*/)?[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?$
                    maxLength: 317
                x-kubernetes-validations:
                - rule: '!has(self.nodeLabel) || self.nodeLabel.indexOf(''/'') <=
                    253'
                  message: the prefix of nodeLabel must not exceed 253 characters
                default: {}
              shardSettings:
                description: Settings for single shards.
                type: array
                maxItems: 1000
                items:
                  type: object
                  required:
                  - shard
                  properties:
                    shard:
                      description: The shard's number.
                      type: integer
                      minimum: 0
                      maximum: 999
                    drain:
                      description: Empty this shard, and give it nothing.
                      type: boolean
                      default: false
                    weights:
                      description: This shard's weights. What is left out follows
                        spec.weights.
                      type: object
                      properties:
                        passing:
                          description: Weight of a passing shard.
                          type: integer
                          minimum: 1
                          maximum: 65535
                        warning:
                          description: Weight of a warning shard. 0 takes nothing
                            and keeps what it has.
                          type: integer
                          minimum: 0
                          maximum: 65535
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - shard
              discovery:
                description: Which clusters are managed, and their settings.
                type: object
                properties:
                  optIn:
                    description: Manage only clusters with ballast.dev/enabled=true.
                    type: boolean
                    default: false
                  parameters:
                    description: Values that replace a cluster setting written as
                      [name].
                    type: object
                    additionalProperties:
                      type: string
                  clusters:
                    description: Settings for clusters by name or label. Later entries
                      win.
                    type: array
                    maxItems: 1000
                    items:
                      type: object
                      required:
                      - settings
                      properties:
                        settings:
                          description: Keys and values as in the ballast.dev/ annotations,
                            without the prefix.
                          type: object
                          additionalProperties:
                            type: string
                        name:
                          description: The name of a cluster, or of its Secret.
                          type: string
                          minLength: 1
                        matchLabels:
                          description: Labels that the cluster's Secret must all have.
                          type: object
                          additionalProperties:
                            type: string
                      x-kubernetes-validations:
                      - rule: has(self.name) != has(self.matchLabels)
                        message: give either name or matchLabels
                  allowOverrides:
                    description: Obey the overrides that `ballast override` sets.
                    type: boolean
                    default: false
                default: {}
              load:
                description: A cluster's load is the sum of these parts, at least
                  1.
                type: object
                properties:
                  applications:
                    description: Load for each Application.
                    type: number
                    minimum: 0
                    maximum: 1000000
                    default: 1
                  perCluster:
                    description: Base load of every cluster.
                    type: number
                    minimum: 0
                    maximum: 1000000
                    default: 0
                  resources:
                    description: Load for each resource that Applications manage.
                    type: number
                    minimum: 0
                    maximum: 1000000
                    default: 0
                  cachedObjects:
                    description: Load for each object in the controller's cache.
                    type: number
                    minimum: 0
                    maximum: 1000000
                    default: 0
                  reconcileSeconds:
                    description: Load for each second a minute that is spent reconciling.
                    type: number
                    minimum: 0
                    maximum: 1000000
                    default: 0
                  smoothingSeconds:
                    description: Half-life of the scraped signals.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 600
                x-kubernetes-validations:
                - rule: '!has(self.applications) || self.applications > 0.0 || self.perCluster
                    > 0.0 || self.resources > 0.0 || self.cachedObjects > 0.0 || self.reconcileSeconds
                    > 0.0'
                  message: give at least one part of the load a factor above 0
                default: {}
              scaling:
                description: How many shards there should be.
                type: object
                properties:
                  mode:
                    description: Recommend only publishes a shard count. Auto resizes
                      the controller.
                    type: string
                    enum:
                    - Recommend
                    - Auto
                    default: Recommend
                  minShards:
                    description: Fewest shards. Without it, Auto keeps at least the
                      count that a person last set.
                    type: integer
                    minimum: 1
                    maximum: 1000
                  maxShards:
                    description: Most shards.
                    type: integer
                    minimum: 1
                    maximum: 1000
                    default: 100
                  targetLoadPerShard:
                    description: The load that one shard should carry.
                    type: integer
                    minimum: 1
                    maximum: 1000000000
                    default: 1000
                  upStabilizationSeconds:
                    description: How long more shards must be needed before Auto adds
                      them.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 300
                  downStabilizationSeconds:
                    description: How long fewer shards must suffice before Auto removes
                      any.
                    type: integer
                    minimum: 0
                    maximum: 31536000
                    default: 3600
                  ceiling:
                    description: ARGOCD_CONTROLLER_REPLICAS stays at this, and only
                      the replica count changes.
                    type: integer
                    minimum: 2
                    maximum: 1000
                  shards:
                    description: 'With mode Auto: this many, not the recommendation.
                      `kubectl scale` sets it.'
                    type: integer
                    minimum: 1
                    maximum: 1000
                x-kubernetes-validations:
                - rule: '!has(self.minShards) || (!has(self.maxShards) || self.minShards
                    <= self.maxShards) && (!has(self.ceiling) || self.minShards <=
                    self.ceiling)'
                  message: minShards must not exceed maxShards, or the ceiling
                default: {}
              memory:
                description: Memory as a second load, and the pods' capacity.
                type: object
                properties:
                  enabled:
                    description: Measure the pods' memory and bound it. With false,
                      the load alone is balanced.
                    type: boolean
                    default: true
                  limitPercent:
                    description: A pod's capacity, as a percentage of its container's
                      memory limit.
                    type: integer
                    minimum: 1
                    maximum: 100
                    default: 80
                default: {}
              split:
                description: 'Experimental: clusters whose Applications several shards
                  share.'
                type: array
                maxItems: 20
                items:
                  type: object
                  required:
                  - server
                  - shards
                  properties:
                    server:
                      description: The cluster's server URL.
                      type: string
                      minLength: 1
                      maxLength: 2000
                    shards:
                      description: The shards that share it. The first is its home.
                      type: array
                      maxItems: 32
                      minItems: 2
                      items:
                        type: integer
                        minimum: 0
                        maximum: 999
                  x-kubernetes-validations:
                  - rule: self.shards.all(a, self.shards.exists_one(b, a == b))
                    message: name each shard once
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - server
          status:
            description: What Ballast last saw and decided.
            type: object
            properties:
              observedGeneration:
                description: The generation last acted on.
                type: integer
              conditions:
                description: The state at a glance.
                type: array
                items:
                  type: object
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  - observedGeneration
                  properties:
                    type:
                      description: Ready, Balanced, Degraded or Resizing.
                      type: string
                    status:
                      description: True or False.
                      type: string
                    reason:
                      description: The cause, as one word.
                      type: string
                    message:
                      description: The cause and any remedy.
                      type: string
                    lastTransitionTime:
                      description: When the status last changed.
                      type: string
                    observedGeneration:
                      description: The generation of the spec that this is about.
                      type: integer
                x-kubernetes-list-type: map
                x-kubernetes-list-map-keys:
                - type
              workload:
                description: Where the shard count was found.
                type: string
              shards:
                description: The shards that every running pod knows.
                type: integer
              recommendedShards:
                description: The shards that this load needs.
                type: integer
              clusters:
                description: Clusters in the fleet.
                type: integer
              applications:
                description: Applications that count as load.
                type: integer
              peakLoadPercent:
                description: The busiest shard's load, as a percentage of an even
                  split.
                type: integer
              pendingMoves:
                description: Clusters that are not at their target.
                type: integer
              unconfirmedMoves:
                description: Moves that no new owner has confirmed.
                type: integer
              handSetPins:
                description: Clusters whose data.shard someone else set.
                type: integer
              stalledClusters:
                description: Clusters that nobody reconciles.
                type: integer
              shardLoads:
                description: Each shard.
                type: array
                items:
                  type: object
                  required:
                  - shard
                  - health
                  - weight
                  - load
                  - bound
                  - clusters
                  - draining
                  - safeToRemove
                  properties:
                    shard:
                      description: The shard's number.
                      type: integer
                    health:
                      description: passing, warning or critical.
                      type: string
                    weight:
                      description: The effective weight.
                      type: integer
                    load:
                      description: The load that it has now.
                      type: integer
                    bound:
                      description: The most load that it should have.
                      type: integer
                    clusters:
                      description: The clusters that it has now.
                      type: integer
                    draining:
                      description: It is being emptied.
                      type: boolean
                    safeToRemove:
                      description: It and every higher shard are empty, with all handovers
                        confirmed.
                      type: boolean
                    memory:
                      description: Its pod's memory.
                      type: object
                      required:
                      - nowMiB
                      - targetMiB
                      - measured
                      properties:
                        nowMiB:
                          description: What it needs between bursts.
                          type: integer
                        peakMiB:
                          description: The most that it is known to have used.
                          type: integer
                        targetMiB:
                          description: What it needs between bursts after the plan.
                          type: integer
                        measured:
                          description: False unless the pod reports the same.
                          type: boolean
                        boundMiB:
                          description: The most that it should use, if memory is balanced.
                          type: integer
                        capacityMiB:
                          description: No move takes it past this.
                          type: integer
                        limitMiB:
                          description: Its container's limit.
                          type: integer
              waiting:
                description: What waits, and why.
                type: array
                items:
                  type: string
              problems:
                description: The first problems, each with its remedy.
                type: array
                items:
                  type: string
              mode:
                description: Apply, Observe, or Suspended while spec.suspend is on.
                type: string
              recommendationBasis:
                description: What recommendedShards follows from.
                type: string
              memory:
                description: The pods' memory after the plan. With memory off it has
                  no figures.
                type: object
                required:
                - measured
                - priority
                properties:
                  measured:
                    description: False while most of it is an estimate.
                    type: boolean
                  priority:
                    description: 'What is balanced: load and memory, or the load alone.'
                    type: string
                    enum:
                    - Both
                    - LoadAlone
                  baseMiB:
                    description: What a pod with no cluster uses.
                    type: integer
                  limitMiB:
                    description: The lowest of the pods' limits.
                    type: integer
                  goMemLimitMiB:
                    description: The pods' GOMEMLIMIT, if it takes effect.
                    type: integer
                  neededLimitMiB:
                    description: The limit that survives a restart and a burst, with
                      the present Go settings.
                    type: integer
                  withGoMemLimit:
                    description: The smaller limit that does with GOMEMLIMIT. Absent
                      if none.
                    type: object
                    required:
                    - limitMiB
                    - goMemLimitMiB
                    properties:
                      limitMiB:
                        description: The container's memory limit.
                        type: integer
                      goMemLimitMiB:
                        description: The variable GOMEMLIMIT.
                        type: integer
                  lowerBound:
                    description: The limits come from an estimate alone, and the pods
                      may need far more.
                    type: boolean
                    default: false
                  failoverLimitMiB:
                    description: The limit that is needed with any one shard lost.
                    type: integer
                  survivesShardLoss:
                    description: The others can take any one shard's clusters. Absent
                      with no limit.
                    type: boolean
                  confinedClusters:
                    description: How many clusters cannot leave their shard.
                    type: integer
                  missingMiB:
                    description: What the pods lack to hold their clusters.
                    type: integer
                  shardsWouldHelp:
                    description: 'While memory is missing: no cluster alone is too
                      large for a pod. Absent if unknown.'
                    type: boolean
              selector:
                description: Selects the controller's pods, for an HPA.
                type: string
              admission:
                description: For the admission policy, while it is installed.
                type: object
                required:
                - shards
                - switches
                - optedOut
                properties:
                  shards:
                    description: Each shard.
                    type: array
                    items:
                      type: object
                      required:
                      - shard
                      - value
                      - usable
                      - hasRoom
                      - servers
                      properties:
                        shard:
                          description: The shard's number.
                          type: integer
                        value:
                          description: That number in base64.
                          type: string
                        usable:
                          description: It runs, and is not being emptied.
                          type: boolean
                        hasRoom:
                          description: It takes new clusters.
                          type: boolean
                        servers:
                          description: 'In base64: those that it has, or had last.'
                          type: array
                          items:
                            type: string
                  switches:
                    description: The entries of spec.discovery.clusters that set enabled.
                    type: array
                    items:
                      type: object
                      required:
                      - enabled
                      properties:
                        enabled:
                          description: The clusters that it selects are managed.
                          type: boolean
                        name:
                          description: A Secret's name.
                          type: string
                        encodedName:
                          description: The same in base64, for a cluster's name.
                          type: string
                        matchLabels:
                          description: A Secret's labels.
                          type: object
                          additionalProperties:
                            type: string
                  optedOut:
                    description: 'In base64: the servers that are switched off.'
                    type: array
                    items:
                      type: string
                  ceiling:
                    description: A Secret without a shard may get no pod.
                    type: boolean
                    default: false
              parts:
                description: Each member's part of each shared cluster.
                type: array
                items:
                  type: object
                  required:
                  - name
                  - shard
                  - applications
                  - targetApplications
                  properties:
                    name:
                      description: The shared cluster.
                      type: string
                    shard:
                      description: One of its members.
                      type: integer
                    applications:
                      description: What that member has now.
                      type: integer
                    targetApplications:
                      description: What it is to have.
                      type: integer
              plan:
                description: The plan. Absent while nothing is to move.
                type: object
                required:
                - moves
                - applications
                - provisional
                properties:
                  moves:
                    description: The clusters that are still to move.
                    type: integer
                  applications:
                    description: Their Applications.
                    type: integer
                  provisional:
                    description: 'It may still change or go: figures are missing,
                      or its gain has not lasted.'
                    type: boolean
                  id:
                    description: What `ballast approve` takes. A provisional plan
                      has none.
                    type: string
                  shards:
                    description: The shard count that a resize goes to.
                    type: integer
                  endsAt:
                    description: About when it will be over. Absent while it waits
                      for a person.
                    type: string
              window:
                description: Absent unless spec.rebalance has windows.
                type: object
                required:
                - open
                properties:
                  open:
                    description: A plan may run now.
                    type: boolean
                  opensAt:
                    description: When the next window opens.
                    type: string
                  closesAt:
                    description: When the open window ends.
                    type: string
