"""Trains, resumes and serves through an object store, whose server runs in this process."""

import json
import os
import socket
import sys
from pathlib import Path

HOST = "127.0.0.1"


def stay_on_this_machine(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        arguments = arguments[1]
    elif event != "socket.getaddrinfo":
        return
    if arguments[0] != HOST:
        print(f"a client tried to reach {arguments[0]}", file=sys.stderr)
        os._exit(1)


def serve_s3(port):
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://{HOST}:{port}", AWS_EC2_METADATA_DISABLED="true",
        AWS_ACCESS_KEY_ID="none", AWS_SECRET_ACCESS_KEY="none", AWS_DEFAULT_REGION="us-east-1",
    )  # fmt: skip
    import s3fs
    from moto.server import ThreadedMotoServer

    ThreadedMotoServer(HOST, port, verbose=False).start()
    s3fs.S3FileSystem().mkdir("bucket")


def serve_gs(port):
    url = f"http://{HOST}:{port}"
    # Each of Google's clients has its own way to stop looking for credentials and other servers.
    os.environ.update(
        STORAGE_EMULATOR_HOST=url, NO_GCE_CHECK="true", DO_NOT_TRACK="1",
        FSSPEC_GCS=json.dumps({"token": "anon"}), GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        TENSORSTORE_GCS_BACKEND="gcs", TENSORSTORE_GCS_HTTP_URL=url,
        TENSORSTORE_GCS_HTTP_VERSION="1.1", GOOGLE_AUTH_TOKEN_FOR_TESTING="none",
    )  # fmt: skip
    from gcp_storage_emulator.server import create_server

    create_server(HOST, port, in_memory=True, default_bucket="bucket").start()


def upload_slowly(model, served, chain, bucket, local):
    """A client of its own stands for the trainer's process."""
    import fsspec
    import pytest

    import jembed

    other = fsspec.filesystem(str(bucket).partition(":")[0], skip_instance_cache=True)
    delta = jembed.save_delta(local / "late", model, since=chain).path
    manifest, first, *others = sorted(filter(Path.is_file, delta.rglob("[!.]*")))
    for file in (first, manifest, *others):
        if file in (first, manifest, others[0]):
            with pytest.raises((FileNotFoundError, jembed.CheckpointError)):
                jembed.apply_delta(bucket / "late", served)
        other.pipe(str(bucket / file.relative_to(local)), file.read_bytes())
    jembed.apply_delta(bucket / "late", served)


def use(bucket, local):
    import jax
    import managed_trainer as trainer
    import orbax.checkpoint as ocp
    import pytest
    from etils import epath
    from saved_models import bits

    import jembed
    from jembed.__main__ import main

    jax.config.update("jax_disable_most_optimizations", True)
    bucket, mode = epath.Path(bucket), ocp.options.AtomicityMode.COMMIT_FILE
    options = {"atomicity_options": ocp.options.AtomicityOptions(mode)}
    trainer.run(bucket / "steps", steps=2, **options)
    assert trainer.run(bucket / "steps", **options) == (2, trainer.run(local / "steps")[1])
    assert not (bucket / "steps/3/default/jembed.json").exists()

    step, (model, _) = bucket / "steps/4/default", trainer.build()
    jembed.restore(step, model)
    served = jembed.for_serving(model)
    jembed.export(bucket / "export", lambda m, keys: m.user(keys), model, jembed.Keys([1, 2]))
    server = jembed.Server(bucket / "export")
    with pytest.raises(ValueError, match="Copy it to a local folder"):
        jembed.Server(bucket / "export", "mapped")
    model.user.write([5], [[1.0] * 4])
    jembed.save_delta(bucket / "delta", model, since=step)
    jembed.apply_delta(bucket / "delta", served)
    server.apply_delta(bucket / "delta")
    assert served.user.read([5]).tolist() == server([5]).tolist() == [[1] * 4]

    model.user.write([5], [[2.0] * 4])
    upload_slowly(model, served, [step, bucket / "delta"], bucket, local)
    assert served.user.read([5]).tolist() == [[2] * 4]

    assert main(["inspect", str(bucket), "--verify"]) == 0
    assert not jembed.warm_start(step, *trainer.build()).differences

    for number in range(2):
        jembed.save(bucket / "latest", model, extra=number)
    assert jembed.restore(bucket / "latest", served) == 1
    assert not (bucket / "latest/save-1/0-000000.safetensors").exists()
    (bucket / "latest/save-2/0-000000.safetensors").write_bytes(b"cut")
    with pytest.raises(jembed.CheckpointError, match="is cut short"):
        jembed.restore(bucket / "latest", served)
    with pytest.raises(FileNotFoundError, match="there is no checkpoint"):
        jembed.restore(bucket / "absent", served)

    jembed.save(local / "saved", model)
    for file in filter(Path.is_file, (local / "saved").rglob("*")):
        (bucket / file.relative_to(local)).write_bytes(file.read_bytes())
    jembed.restore(bucket / "saved", copy := trainer.build()[0])
    assert bits(copy.film, copy.head) == bits(model.film, model.head)


if __name__ == "__main__":
    sys.addaudithook(stay_on_this_machine)
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    {"s3": serve_s3, "gs": serve_gs}[sys.argv[1]](port)
    try:
        use(f"{sys.argv[1]}://bucket", Path.cwd() / "local")
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)  # The server's thread would never end.
