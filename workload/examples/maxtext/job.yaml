# Unmodified MaxText, which recovers by itself. The operator replaces its lost slices and reports them.
# docs/porting.md lists what does not hold for it. This manifest has not run on TPUs.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: maxtext}
spec:
  runtime: Pathways
  selfManaged: true
  accelerator: v5e-32
  slices: {min: 2, max: 3}
  pathways:
    version: jax-0.10.2 # The JAX version of the image.
    scratchDirectory: gs://my-bucket/pathways-scratch
  template:
    spec:
      containers:
        - name: trainer
          image: my-registry/maxtext
          command: [python3, -m, maxtext.trainers.pre_train.train]
          args:
            - src/maxtext/configs/base.yml
            - run_name=maxtext
            - base_output_directory=gs://my-bucket/maxtext
            - dataset_type=grain
            - grain_train_files=gs://my-bucket/data/*.array_record
            - enable_single_controller=true
            - elastic_enabled=true
            - elastic_min_slice_count=2 # As slices.min. The default, -1, never shrinks.
            - elastic_max_retries=100000 # The default, 10, also counts growth.
            - elastic_timeout_seconds=86400 # The default, 300, fails on a longer gap in capacity.
            - checkpoint_period=100 # Every resize rewinds to a checkpoint; the default is 10000.
            - grain_use_elastic_iterator=true
            - packing=false # Packing conflicts with its elastic iterator.
