# For the sandbox. Start it from the repository's root, where this command's path is found:
#   reslice sandbox up --dir /tmp/sandbox --slices 3
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: demo}
spec:
  runtime: MultiController
  accelerator: cpu
  slices: {min: 2, max: 3, settleSeconds: 2}
  snapshot: {everySteps: 10}
  template:
    spec:
      containers:
        - name: trainer
          image: reslice-example
          command: [python, workload/examples/demo/train.py]
