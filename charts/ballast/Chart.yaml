apiVersion: v2
name: ballast
description: Spreads Argo CD's clusters evenly over its controller shards, and moves few
type: application
version: "0.2.0"
appVersion: "0.2.0"
kubeVersion: ">=1.27.0-0"
keywords: [argocd, sharding, operator]
