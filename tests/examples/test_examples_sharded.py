import contextlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from examples_under_test import EXAMPLES, made_up_ratings, write_movielens


def train(*arguments):
    process = subprocess.Popen(
        [sys.executable, "sharded_dlrm.py", "--json", *map(str, arguments)],
        cwd=EXAMPLES,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # jax.distributed catches SIGTERM.
    assert process.returncode == 0, errors
    assert "Warning" not in errors
    return output, json.loads(next(line for line in output.splitlines() if line.startswith("{")))


@pytest.mark.large
def test_two_processes_train_as_one_device_does(tmp_path):
    # 600 rows train, so the second process has no share of the last batch.
    data = write_movielens(tmp_path, made_up_ratings(num_films=500))
    options = "--data", data, "--epochs", 7
    _, alone = train(*options, "--devices", 1)
    output, together = train(*options, "--devices", 2, "--processes", 2)
    assert "RowWise('devices')" in output and "Each of 4 devices" in output
    np.testing.assert_allclose(together["losses"], alone["losses"], rtol=1e-3)
    assert abs(together["auc"] - alone["auc"]) < 0.005
    assert np.mean(alone["losses"][-1]) < np.mean(alone["losses"][0]) - 0.01
