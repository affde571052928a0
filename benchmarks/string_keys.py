"""Times Keys.from_strings on each kind of column."""

import argparse
import timeit

import numpy as np
import pandas as pd
import pyarrow as pa

import jembed


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.string_keys", description=__doc__)
    parser.add_argument("--strings", type=int, default=1_000_000)
    count = parser.parse_args().strings // 10 * 10
    rng = np.random.default_rng(0)
    numbers = (10 ** rng.uniform(0, 12, count)).astype(np.int64)
    strings = [f"user:{number}" for number in numbers.tolist()]
    flat = pa.array(strings)
    columns = {
        "Arrow": flat,
        "Arrow, a tenth of them null": pa.array(strings, mask=rng.random(count) < 0.1),
        "Arrow, in lists of 10": pa.ListArray.from_arrays(np.arange(0, count + 1, 10), flat),
        "pandas, on Arrow": pd.Series(strings, dtype="string[pyarrow]"),
        "NumPy": np.array(strings),
        "list": strings,
    }
    print(f"{count:,} strings of 6 to 17 bytes")
    for name, column in columns.items():
        timer = timeit.Timer(lambda column=column: jembed.Keys.from_strings(column))  # type: ignore[misc]
        print(f"{name:28} {count / np.median(timer.repeat(7, 1)) / 1e6:6.1f}M a second")


if __name__ == "__main__":
    main()
