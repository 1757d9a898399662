# Checks one host with your training image: kubectl apply -f pod.yaml && kubectl logs -f reslice-selftest
# For a GPU, select cloud.google.com/gke-accelerator, ask for nvidia.com/gpu, and write --expect=gpu.
apiVersion: v1
kind: Pod
metadata: {name: reslice-selftest}
spec:
  restartPolicy: Never
  serviceAccountName: default # The one that your jobs use, so that the bucket's rights are tried.
  nodeSelector: # A TPU slice of one host. One host of a larger slice cannot start alone.
    cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice
    cloud.google.com/gke-tpu-topology: 2x2
  containers:
    - name: trainer
      image: my-registry/reslice-example
      command: [python, -m, reslice.selftest]
      args: [--expect=tpu, --checkpoint-directory=gs://my-bucket/checkpoints]
      resources:
        limits: {google.com/tpu: 4}
