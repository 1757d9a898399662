# Unmodified MaxText 0.2.7, which recovers by itself. The operator replaces its lost slices and reports them.
# docs/maxtext.md lists what does not hold for it. This manifest has not run on TPUs.
apiVersion: reslice.dev/v1alpha1
kind: ElasticTrainingJob
metadata: {name: maxtext}
spec:
  runtime: Pathways
  selfManaged: true
  accelerator: v5e-32
  slices: {min: 2, max: 3}
  pathways:
    repository: us-docker.pkg.dev/cloud-tpu-v2-images/pathways
    version: 20261111-jax_0.11.1 # The image must have this version of JAX.
    scratchDirectory: gs://my-bucket/pathways-scratch
  template:
    spec:
      containers:
        - name: trainer
          image: my-registry/maxtext
          command: [python3, -m, maxtext.trainers.pre_train.train]
          args:
            - run_name=maxtext
            - base_output_directory=gs://my-bucket/maxtext
            - enable_single_controller=true
            - elastic_enabled=true
            - elastic_min_slice_count=2 # As slices.min. The default, -1, never shrinks.
            - elastic_max_retries=100000 # Growth counts as a retry too.
            - elastic_timeout_seconds=86400 # A longer gap in capacity fails the job.
            # With snapshots in host memory, a lost slice replays up to one interval, and growth replays nothing.
            - elastic_backup_kind=snapshot
            - elastic_snapshot_interval=10
            - shard_optimizer_over_data=false # Each slice must hold the whole state, or a loss needs a checkpoint.
            - checkpoint_period=250 # The job rewinds to a checkpoint when the head or every slice is lost.
            # By default, the global batch shrinks with the job. Keeping it needs a whole per_device_batch_size.
            - elastic_global_batch_size_mode=constant_padded
            - per_device_batch_size=1
            # Snapshots need Grain's elastic iterator, which takes one pattern of ArrayRecord files and no packing.
            - dataset_type=grain
            - grain_file_type=arrayrecord
            - grain_train_files=gs://my-bucket/data/*.array_record
            - grain_use_elastic_iterator=true
            - packing=false
            - use_truncation=true
