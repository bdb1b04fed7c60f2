"""The model file: round trips, damaged files and atomic writes."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from headstart import Network
from headstart.network import write_atomically

X = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.fixture
def path(tmp_path):
    Network([2, 3, 1], seed=0).save(tmp_path / "net.model")
    return tmp_path / "net.model"


def test_save_and_load_round_trip(path):
    net = Network([2, 4, 2], "tanh", "softmax", 0.01, seed=0).fit(X, ["a", "b", "b", "a"], steps=50)
    net.save(path)
    loaded = Network.load(path)
    assert repr(loaded) == repr(net)
    assert np.array_equal(loaded.theta, net.theta)
    assert loaded.history == net.history
    assert loaded.predict(X).tolist() == net.predict(X).tolist()


def test_file_is_safetensors_with_json_metadata(path):
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["format_version"] == "2"
        assert json.loads(file.metadata()["model"])["network"]["layers"] == [2, 3, 1]
        assert file.get_tensor("layer0").shape == (3, 3)


def test_flipped_bit_is_detected_or_has_no_effect(path):
    content = path.read_bytes()
    theta = Network.load(path).theta
    rejected_count = 0
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        try:
            assert np.array_equal(Network.load(path).theta, theta)
        except ValueError as error:
            rejected_count += str(path) in str(error)
    assert rejected_count > 0.95 * len(content)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_file_is_rejected(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ValueError, match="damaged"):
        Network.load(path)


def test_load_does_not_execute_pickle(path, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    path.write_bytes(pickle.dumps(CreatesFile()))
    with pytest.raises(ValueError, match="not a model file"):
        Network.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"format": "headstart", "format_version": "3"}, "Upgrade headstart"),
        ({"format": "pt"}, "not a headstart model"),
    ],
)
def test_newer_and_foreign_files_have_distinct_errors(path, metadata, message):
    safetensors.numpy.save_file({"layer0": np.zeros(1)}, path, metadata)
    with pytest.raises(ValueError, match=message):
        Network.load(path)


def test_nan_weights_are_not_saved(path):
    before = path.read_bytes()
    net = Network([2, 1])
    net.theta[0] = np.nan
    with pytest.raises(ValueError, match="not saved"):
        net.save(path)
    assert path.read_bytes() == before


def test_interrupted_write_leaves_only_original_file(path):
    before = path.read_bytes()
    with pytest.raises(KeyboardInterrupt), write_atomically(path) as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_replacing_file_preserves_permissions_and_symlinks(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    Network([5, 1]).save(link)
    assert link.is_symlink()
    assert path.stat().st_mode & 0o777 == 0o600
    assert Network.load(path).layers == (5, 1)
