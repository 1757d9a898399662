"""The Keras example."""

from tests.frameworks import runs


def test_fit_loses_a_slice_grows_back_and_has_the_losses_of_an_uninterrupted_run(launch, tmp_path):
    program, env = [runs.EXAMPLES / "keras" / "train.py", 200], {"KERAS_BACKEND": "jax"}
    job = runs.start(launch, tmp_path / "elastic", program, env, slices=(2, 3))
    runs.lose_a_slice_and_grow_back(job, 3)
    runs.finish(job)
    expected = runs.uninterrupted(tmp_path / "plain", program, env)
    assert expected[200] < 0.9 * expected[1]
    runs.assert_same_losses(job, expected)
