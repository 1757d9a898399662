# Unmodified MaxText 0.2.7, which Reslice resizes and restores. See docs/maxtext.md. This manifest has not run on TPUs.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: maxtext}
spec:
  runtime: MultiController
  accelerator: v5e-32
  slices: {min: 2, max: 3, spares: 1}
  checkpoint: {directory: gs://my-bucket/reslice, everySteps: 1000}
  template:
    spec:
      containers:
        - name: trainer
          image: my-registry/maxtext # With reslice[workload] added.
          command: [python3, -m, reslice.maxtext]
          args:
            - run_name=maxtext
            - base_output_directory=gs://my-bucket/maxtext
            - per_device_batch_size=1
            # The same data order at every size needs Grain's elastic iterator, which takes no packing.
            - dataset_type=grain
            - grain_file_type=arrayrecord
            - grain_train_files=gs://my-bucket/data/*.array_record
            - grain_use_elastic_iterator=true
            - packing=false
            - use_truncation=true
