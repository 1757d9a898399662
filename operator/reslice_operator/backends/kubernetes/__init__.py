"""Runs jobs on Kubernetes: kopf watches, a JobSet for each slice, and the status in the resource."""
