"""Makes one chosen call to the disk or to a server fail."""

import contextlib
import errno
import io
import os
import threading

import pytest
import redis

from jembed.offload.stores import _redis_servers, _ssd_files, _ssd_segments

_OF_FILES = "open", "stat", "mkdir", "rename", "replace", "unlink", "rmdir", "listdir", "scandir"


class Faults:
    """Counts the calls, from 0. If the fault is lasting, all the later ones fail too."""

    def __init__(self, folder, at=None, is_lasting=False, share_done=0.0):
        self._folder, self._at, self._is_lasting = str(folder), at, is_lasting
        self._share_done, self._lock = share_done, threading.Lock()
        self.count = 0

    def _strikes(self):
        with self._lock:
            number, self.count = self.count, self.count + 1
        return self._at is not None and (
            number >= self._at if self._is_lasting else number == self._at
        )

    def _of_files(self, real):
        def call(path, *arguments, **options):
            is_ours = isinstance(path, int) or options.get("dir_fd") is not None
            if (is_ours or str(path).startswith(self._folder)) and self._strikes():
                raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
            return real(path, *arguments, **options)

        return call

    def _of_records(self, real):
        """The C++ reports to its last argument."""

        def call(name, *arguments):
            if not (name.startswith("files_") and self._strikes()):
                return real(name, *arguments)
            arguments[-1][0] = errno.EIO

        return call

    def _of_server(self, real):
        """The connection breaks after some or all of a round trip's commands have been run."""

        def send(node, commands, raise_on_error=False):
            if not self._strikes():
                return real(node, commands, raise_on_error)
            real(node, commands[: round(self._share_done * len(commands))], raise_on_error)
            raise redis.ConnectionError("Connection reset by peer")

        return send

    @contextlib.contextmanager
    def injected(self):
        with pytest.MonkeyPatch.context() as patch:
            for module, name in ((io, "open"), *((os, name) for name in (*_OF_FILES, "fsync"))):
                patch.setattr(module, name, self._of_files(getattr(module, name)))
            for module in (_ssd_files, _ssd_segments):
                patch.setattr(module, "call", self._of_records(module.call))
            patch.setattr(_redis_servers, "_send", self._of_server(_redis_servers._send))
            yield
