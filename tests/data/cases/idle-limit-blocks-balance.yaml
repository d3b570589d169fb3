apiVersion: ballast.dev/v1alpha1
kind: Fleet
memory:
  limitMiB: 8192
shards: 4
clusters:
- {name: build0, server: 'https://api.build0.example.com:6443', apps: 5, shard: 1}
- {name: build1, server: 'https://api.build1.example.com:6443', apps: 5, shard: 3}
- {name: build10, server: 'https://api.build10.example.com:6443', apps: 5, shard: 1}
- {name: build11, server: 'https://api.build11.example.com:6443', apps: 5, shard: 3}
- {name: build12, server: 'https://api.build12.example.com:6443', apps: 5, shard: 0}
- {name: build2, server: 'https://api.build2.example.com:6443', apps: 5, shard: 1}
- {name: build3, server: 'https://api.build3.example.com:6443', apps: 5, shard: 0}
- {name: build4, server: 'https://api.build4.example.com:6443', apps: 5, shard: 0}
- {name: build5, server: 'https://api.build5.example.com:6443', apps: 5, shard: 2}
- {name: build6, server: 'https://api.build6.example.com:6443', apps: 5, shard: 2}
- {name: build7, server: 'https://api.build7.example.com:6443', apps: 5, shard: 2}
- {name: build8, server: 'https://api.build8.example.com:6443', apps: 5, shard: 2}
- {name: build9, server: 'https://api.build9.example.com:6443', apps: 5, shard: 3}
- {name: ci, server: 'https://ci.example.com', apps: 30, shard: 3}
- {name: in-cluster, server: 'https://kubernetes.default.svc', apps: 12, shard: 0}
- {name: mgmt, server: 'https://mgmt.example.com', apps: 6, shard: 1}
