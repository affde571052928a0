"""Disks that are too small, mounted buckets, and the files that TensorFlow gives to epath."""

import contextlib
import errno
import os
import shutil

import jax.numpy as jnp
import pytest
from etils.epath import backend, gpath
from flax import nnx
from saved_models import bits, one_table

import jembed

from support import normal

pytestmark = pytest.mark.host_only


def files_in(folder):
    return [path for path in folder.rglob("[!.]*") if path.is_file()]


@pytest.mark.parametrize("save", [jembed.save, jembed.save_tables])
def test_a_table_that_is_larger_than_the_disk_is_refused_at_once(tmp_path, save):
    if shutil.disk_usage(tmp_path).free > 4e12:
        pytest.skip("needs a disk of less than 4 TB")
    placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
    table = jembed.Embed(10**9, 1000, placement=placement, rngs=nnx.Rngs(0))
    with pytest.raises(OSError, match=r"needs at least 4,0\d\d\.\d\d GB, but .* GB free") as caught:
        save(tmp_path / "saved.safetensors", table)
    assert caught.value.errno == errno.ENOSPC and not files_in(tmp_path)


@pytest.mark.parametrize("save", [jembed.save, jembed.save_tables])
def test_a_mounted_bucket_without_renames_is_refused_at_once(tmp_path, monkeypatch, save):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refuse)
    with pytest.raises(OSError, match=r"cannot rename a file.*etils\.epath\.Path"):
        save(tmp_path / "saved.safetensors", one_table(normal(3, 2)))
    assert not files_in(tmp_path)
    with pytest.raises(ValueError, match=r"pass etils\.epath\.Path\(url\)") as caught:
        save("s3://bucket/saved.safetensors", one_table(normal(3, 2)))
    assert "mount" not in str(caught.value).lower()


class GFile:
    """As much of a file as TensorFlow's has."""

    def __init__(self, file):
        self._file, self.read, self.tell = file, file.read, file.tell

    def seek(self, offset, whence=0):
        self._file.seek(offset, whence)

    def write(self, data):
        assert isinstance(data, bytes | str)
        self._file.write(data)


class WithGFiles(type(backend.os_backend)):
    @contextlib.contextmanager
    def open(self, path, mode):
        with open(path, mode) as file:
            yield GFile(file)


def test_a_bucket_whose_files_are_tensorflows(tmp_path):
    class Bucket(gpath.PosixGPath):
        """A local folder that looks like a URL. With TensorFlow installed, the files are its."""

        _backend = backend.tf_backend if gpath._is_tf_installed() else WithGFiles()

        def __str__(self):
            return f"bucket:/{self._path_str}"

        def mkdir(self, *_, **__):
            os.makedirs(self._path_str, exist_ok=True)  # A bucket has no folders to lack.

    def build(seed):
        placement = jembed.Placement(memory=jembed.Offload("dram", cache_rows=8))
        keyed = jembed.Embed(None, 2, placement=placement, rngs=nnx.Rngs(0))
        keyed.write([seed, 9], normal(2, 2, seed=seed))
        bias = nnx.Param(jnp.full(2, seed))
        return nnx.Dict(plain=one_table(normal(3, 2, seed=seed)), keyed=keyed, bias=bias)

    bucket, model, copy = Bucket(tmp_path), build(1), build(2)
    chain = [jembed.save(bucket / "base", model).path]
    jembed.export(bucket / "export", lambda m, ids: m.plain(ids), model, [[0]], pad=False)
    server = jembed.Server(bucket / "export")
    model.plain.write([1], [[7, 7]])
    model.keyed.delete([1])
    chain.append(jembed.save_delta(bucket / "delta", model, since=chain).path)
    jembed.restore(chain[0], copy)
    jembed.apply_delta(chain[1], copy)
    server.apply_delta(chain[1])
    assert server([[0], [1]]).tolist() == model.plain.read([0, 1]).tolist()
    jembed.restore(jembed.fold_deltas(bucket / "folded", since=chain).path, other := build(3))
    for each in (copy, other):
        assert bits(each.plain) == bits(model.plain) and each.bias[...].tolist() == [1, 1]
        assert each.keyed.read(range(10)).tolist() == model.keyed.read(range(10)).tolist()
    min(tmp_path.glob("base/*/*.safetensors")).unlink()
    with pytest.raises(jembed.CheckpointError, match="is missing"):
        jembed.restore(chain[0], copy)
