# Rendered from charts/ballast by `make generate`.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: ballast
      app.kubernetes.io/component: operator
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
rules:
- apiGroups:
  - ballast.dev
  resources:
  - shardpolicies
  verbs:
  - list
  - watch
- apiGroups:
  - ballast.dev
  resources:
  - shardpolicies/status
  verbs:
  - patch
- apiGroups:
  - ''
  resources:
  - secrets
  verbs:
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - apps
  resources:
  - statefulsets
  - deployments
  verbs:
  - list
  - watch
- apiGroups:
  - argoproj.io
  resources:
  - applications
  verbs:
  - list
  - watch
  - patch
- apiGroups:
  - ''
  resources:
  - events
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - create
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  verbs:
  - get
  - update
  resourceNames:
  - ballast
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - list
  - watch
  - create
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - update
  resourceNames:
  - ballast-state
  - ballast-history
- apiGroups:
  - ''
  resources:
  - configmaps
  verbs:
  - update
  - delete
  resourceNames:
  - ballast-report
  - ballast-shard-0
  - ballast-shard-1
  - ballast-shard-2
  - ballast-shard-3
  - ballast-shard-4
  - ballast-shard-5
  - ballast-shard-6
  - ballast-shard-7
  - ballast-shard-8
  - ballast-shard-9
  - ballast-shard-10
  - ballast-shard-11
  - ballast-shard-12
  - ballast-shard-13
  - ballast-shard-14
  - ballast-shard-15
  - ballast-shard-16
  - ballast-shard-17
  - ballast-shard-18
  - ballast-shard-19
  - ballast-shard-20
  - ballast-shard-21
  - ballast-shard-22
  - ballast-shard-23
  - ballast-shard-24
  - ballast-shard-25
  - ballast-shard-26
  - ballast-shard-27
  - ballast-shard-28
  - ballast-shard-29
  - ballast-shard-30
  - ballast-shard-31
  - ballast-shard-32
  - ballast-shard-33
  - ballast-shard-34
  - ballast-shard-35
  - ballast-shard-36
  - ballast-shard-37
  - ballast-shard-38
  - ballast-shard-39
  - ballast-shard-40
  - ballast-shard-41
  - ballast-shard-42
  - ballast-shard-43
  - ballast-shard-44
  - ballast-shard-45
  - ballast-shard-46
  - ballast-shard-47
  - ballast-shard-48
  - ballast-shard-49
  - ballast-shard-50
  - ballast-shard-51
  - ballast-shard-52
  - ballast-shard-53
  - ballast-shard-54
  - ballast-shard-55
  - ballast-shard-56
  - ballast-shard-57
  - ballast-shard-58
  - ballast-shard-59
  - ballast-shard-60
  - ballast-shard-61
  - ballast-shard-62
  - ballast-shard-63
  - ballast-shard-64
  - ballast-shard-65
  - ballast-shard-66
  - ballast-shard-67
  - ballast-shard-68
  - ballast-shard-69
  - ballast-shard-70
  - ballast-shard-71
  - ballast-shard-72
  - ballast-shard-73
  - ballast-shard-74
  - ballast-shard-75
  - ballast-shard-76
  - ballast-shard-77
  - ballast-shard-78
  - ballast-shard-79
  - ballast-shard-80
  - ballast-shard-81
  - ballast-shard-82
  - ballast-shard-83
  - ballast-shard-84
  - ballast-shard-85
  - ballast-shard-86
  - ballast-shard-87
  - ballast-shard-88
  - ballast-shard-89
  - ballast-shard-90
  - ballast-shard-91
  - ballast-shard-92
  - ballast-shard-93
  - ballast-shard-94
  - ballast-shard-95
  - ballast-shard-96
  - ballast-shard-97
  - ballast-shard-98
  - ballast-shard-99
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: ballast
subjects:
- kind: ServiceAccount
  name: ballast
  namespace: argocd
---
apiVersion: v1
kind: Service
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
spec:
  selector:
    app.kubernetes.io/name: ballast
    app.kubernetes.io/component: operator
  ports:
  - name: http
    port: 8080
    targetPort: http
    protocol: TCP
  - name: dns
    port: 53
    targetPort: dns
    protocol: UDP
  - name: dns-tcp
    port: 53
    targetPort: dns-tcp
    protocol: TCP
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ballast
  namespace: argocd
  labels:
    app.kubernetes.io/component: operator
    app.kubernetes.io/name: ballast
    app.kubernetes.io/version: 0.2.0
spec:
  replicas: 2
  revisionHistoryLimit: 3
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: ballast
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/name: ballast
        app.kubernetes.io/version: 0.2.0
    spec:
      serviceAccountName: ballast
      automountServiceAccountToken: true
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: ballast
        image: argocd-ballast:0.2.0
        imagePullPolicy: IfNotPresent
        args:
        - run
        - --namespace=$(POD_NAMESPACE)
        - --identity=$(POD_NAME)
        - --listen=:8080
        - --log-level=info
        - --log-format=text
        env:
        - name: POD_NAMESPACE
          valueFrom:
            fieldRef:
              fieldPath: metadata.namespace
        - name: POD_NAME
          valueFrom:
            fieldRef:
              fieldPath: metadata.name
        ports:
        - name: http
          containerPort: 8080
          protocol: TCP
        - name: dns
          containerPort: 8053
          protocol: UDP
        - name: dns-tcp
          containerPort: 8053
          protocol: TCP
        startupProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 2
          timeoutSeconds: 2
          failureThreshold: 60
        livenessProbe:
          httpGet:
            path: /healthz
            port: http
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 3
        readinessProbe:
          httpGet:
            path: /readyz
            port: http
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            memory: 384Mi
          requests:
            cpu: 50m
            memory: 128Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: tmp
          mountPath: /tmp
      volumes:
      - name: tmp
        emptyDir:
          sizeLimit: 16Mi
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: ballast
            app.kubernetes.io/component: operator
      - topologyKey: topology.kubernetes.io/zone
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: ballast
            app.kubernetes.io/component: operator
