apiVersion: ballast.dev/v1alpha1
kind: Fleet
memory:
  limitMiB: 8192
shards: 17
clusters:
- {name: c0, server: 'https://c0.example.com', apps: 1300, shard: 11}
- {name: c1, server: 'https://c1.example.com', apps: 900, shard: 7}
- {name: c2, server: 'https://c2.example.com', apps: 750, shard: 13}
- {name: c3, server: 'https://c3.example.com', apps: 600, shard: 4}
- {name: c4, server: 'https://c4.example.com', apps: 500, shard: 5}
- {name: c5, server: 'https://c5.example.com', apps: 400, shard: 6}
- {name: c6, server: 'https://c6.example.com', apps: 300, shard: 0}
- {name: c7, server: 'https://c7.example.com', apps: 200, shard: 5}
- {name: c8, server: 'https://c8.example.com', apps: 100, shard: 5}
