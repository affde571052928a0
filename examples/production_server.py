"""Serves what production.py publishes, behind Flask. It has none of the model's code.

With --port it answers over HTTP, and takes each day's delta as that appears. Without, it stands in
for the users too, and checks every answer against the trainer's.
"""

import argparse
import itertools
import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import flask

import jembed

NUM_CLIENTS = 8
POLL_SECONDS = 0.05


def web_app(server: jembed.Server) -> flask.Flask:
    app = flask.Flask(__name__)

    @app.post("/recommend")
    def recommend() -> Any:
        """Takes {"user": ["user:1"], "recent": [["Heat", "Casino"]]}."""
        try:
            version, films = server.versioned(flask.request.get_json())
        except (TypeError, ValueError) as error:
            if isinstance(error, jembed.CheckpointError):
                raise
            return {"error": str(error)}, 400
        # As text, since JavaScript would round a 64-bit key.
        return {"version": version, "films": films.astype(str).tolist()}

    return app


def once_saved(read: Callable[[Path], Any], path: Path) -> Any:
    while True:
        try:
            return read(path)
        except FileNotFoundError:
            time.sleep(POLL_SECONDS)


def follow(server: jembed.Server, folder: Path, days: Iterable[int]) -> Iterator[Any]:
    """Applies each day's delta, and yields its `extra`."""
    for day in days:
        yield once_saved(server.apply_delta, path := folder / "published" / str(day))
        rows = jembed.Checkpoint(path).tables
        changes = f"{rows['user']:,} users and {rows['film']:,} films"
        print(f"server:  day {day} changes {changes}", flush=True)


def check(server: jembed.Server, folder: Path, num_days: int) -> None:
    app, probes, is_over = web_app(server), server.extra["probes"], threading.Event()

    def ask() -> str:
        if (response := app.test_client().post("/recommend", json=probes)).status_code != 200:
            raise RuntimeError(f"a request failed: {response.text}")
        return response.text

    def keep_asking() -> Iterator[str]:
        yield ask()
        while not is_over.wait(POLL_SECONDS):
            yield ask()

    answers, expected = Counter([ask()]), [server.extra["answers"]]
    with ThreadPoolExecutor(NUM_CLIENTS) as threads:
        clients = [threads.submit(lambda: Counter(keep_asking())) for _ in range(NUM_CLIENTS)]
        try:
            for extra in follow(server, folder, range(2, num_days + 1)):
                expected.append(extra["answers"])
                answers[ask()] += 1
        finally:
            is_over.set()
    answers, num_equal = sum((client.result() for client in clients), answers), 0
    for text, count in answers.items():
        answer = json.loads(text)
        num_equal += count * (answer["films"] == expected[answer["version"]])
    print(json.dumps({"versions": len(expected), "requests": answers.total(), "equal": num_equal}))
    sys.exit(num_equal != answers.total())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="the trainer's --folder")
    add("--days", type=int, default=6, help="to check, without --port (default: %(default)s)")
    add("--port", type=int, help="to listen on, at 127.0.0.1")
    add("--memory", choices=("mapped", "pinned_host"), help="where the rows stay")
    options = parser.parse_args()
    server = once_saved(lambda path: jembed.Server(path, options.memory), options.folder / "export")
    if options.port is None:
        return check(server, options.folder, options.days)
    app, days = web_app(server), itertools.count(2)
    threading.Thread(target=app.run, args=("127.0.0.1", options.port), daemon=True).start()
    for _ in follow(server, options.folder, days):
        pass


if __name__ == "__main__":
    main()
