apiVersion: v2
name: reslice
description: Keeps a JAX training job running while TPU or GPU slices come and go.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
