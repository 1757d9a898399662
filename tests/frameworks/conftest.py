import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter
from maxtext.input_pipeline.protos import example_pb2


@pytest.fixture(scope="session")
def records(tmp_path_factory):
    """Rows of tokens for MaxText. They differ in length and content, so the loss tells one batch from another."""
    path, random = tmp_path_factory.mktemp("data") / "rows.array_record", np.random.default_rng(0)
    writer = ArrayRecordWriter(str(path), "group_size:1")
    for _ in range(500):
        example = example_pb2.Example()
        tokens = 3 + np.cumsum(random.integers(1, 4, random.integers(8, 17))) % 60
        example.features.feature["text"].int64_list.value.extend(tokens.tolist())
        writer.write(example.SerializeToString())
    writer.close()
    return path
