"""Manifests for tests."""

from reslice_operator.api.spec import Spec


def manifest(name="job", command=("python", "train.py"), container=None, pod=None, **spec):
    trainer = {"name": "trainer", "image": "image", "command": list(command)} | (container or {})
    defaults = {
        "runtime": "MultiController",
        "accelerator": "cpu",
        "slices": {"min": 2, "max": 3},
        "template": {"spec": {"containers": [trainer]} | (pod or {})},
    }
    return {
        "apiVersion": "reslice.dev/v1alpha1",
        "kind": "ElasticTrainingJob",
        "metadata": {"name": name},
        "spec": defaults | spec,
    }


def edited(model, **changes):
    """A part of the spec after an edit."""
    assert changes.keys() <= type(model).model_fields.keys()
    return model.model_copy(update=changes)


def spec(**changes):
    return Spec.model_validate(manifest(**changes)["spec"])
