# Two to three v5e-32 slices and a hot spare, on Pathways. Build the image from the Dockerfile beside this file.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: spirals}
spec:
  runtime: Pathways
  accelerator: v5e-32
  slices: {min: 2, max: 3, spares: 1}
  checkpoint: {directory: gs://my-bucket/spirals, everySteps: 1000}
  pathways:
    repository: us-docker.pkg.dev/cloud-tpu-v2-images/pathways
    version: 20261111-jax_0.11.1 # The image must have this version of JAX.
  template:
    spec:
      containers:
        - {name: trainer, image: my-registry/reslice-example, command: [python, train.py]}
