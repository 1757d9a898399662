# The operator's image: docker build -t reslice-operator .
FROM python:3.11-slim
WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE reslice-source/
COPY charts reslice-source/charts
COPY operator reslice-source/operator
COPY workload reslice-source/workload
RUN pip install --no-cache-dir -c reslice-source/constraints.txt "./reslice-source[operator]"
USER 65532:65532
CMD ["python", "-m", "reslice_operator"]
