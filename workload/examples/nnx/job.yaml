# Two to three v5e-32 slices and a hot spare, on Pathways. Build the image from the Dockerfile beside this file.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: spirals}
spec:
  runtime: Pathways
  accelerator: v5e-32
  slices: {min: 2, max: 3, spares: 1}
  checkpoint: {directory: gs://my-bucket/spirals, everySteps: 1000}
  pathways: {version: jax-0.10.2} # The JAX version of the image.
  template:
    spec:
      containers:
        - {name: trainer, image: my-registry/reslice-example, command: [python, train.py]}
