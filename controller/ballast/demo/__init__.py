"""The local control plane and stand-in Argo CD that the demo and the tests share."""
