"""Incidents that are staged on a throwaway Kubernetes, with the real Argo CD and a real kubelet."""
