"""The side that touches Kubernetes: watches fill a cache, and one reconciler per job applies its plan."""
