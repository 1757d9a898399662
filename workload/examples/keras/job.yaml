# `reslice launch job.yaml --dir run` tries this on your machine. For a cluster, change the accelerator and the image.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: keras}
spec:
  runtime: MultiController
  accelerator: cpu
  slices: {min: 1, max: 2}
  template:
    spec:
      containers:
        - name: trainer
          image: my-registry/keras
          command: [python, train.py]
          env: [{name: KERAS_BACKEND, value: jax}]
