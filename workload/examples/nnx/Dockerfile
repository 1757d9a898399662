# From the repository's root: docker build -f workload/examples/nnx/Dockerfile -t reslice-example .
# This suits Pathways, whose head has no accelerator, and CPUs. For MultiController on accelerators, add
# --build-arg ACCELERATOR='jax[tpu]' or 'jax[cuda12]'.
# On this Python, constraints.txt pins the JAX that job.yaml's Pathways images are made for. Change them together.
FROM python:3.12-slim
ARG ACCELERATOR=jax
WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE reslice-source/
COPY charts reslice-source/charts
COPY operator reslice-source/operator
COPY workload reslice-source/workload
RUN pip install --no-cache-dir -c reslice-source/constraints.txt "./reslice-source[workload]" flax grain optax "$ACCELERATOR"
COPY workload/examples/nnx/train.py ./
# Where GKE mounts the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 65532:65532
CMD ["python", "train.py"]
