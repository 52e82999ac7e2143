"""Seeded file mutations for fuzzing: of raw bytes, text tokens, floats, or JSON structure."""

import json
import re

import numpy as np

EDGE_CASE_VALUES = [
    None, True, 0, -1, 0.5, 10**9, 10**400, 1e300, -1e39, 1e-300, float("nan"), float("inf"),
    "", "text", "\0", "\ud800", "a\n" * 500, "/" + "x" * 5000, [], [[]], [1, "a"], {}, {"a": 1},
]  # fmt: skip
EDGE_CASE_TOKENS = [
    "",
    "nan",
    "-inf",
    "0",
    "-1",
    "1e300",
    "1e39",
    "1e-300",
    "9" * 30,
    "x" * 5000,
    "\n",
]
EDGE_CASE_FLOATS = [np.nan, np.inf, 0, -1, 1e39, 1e300, 1e-300]


def iterate_mutations(file, count, seed=0):
    """Overwrites `file` with fixed cases and `count` random mutations, yielding after each.

    The original contents are restored when the generator finishes or is closed.
    """
    original, rng = file.read_bytes(), np.random.default_rng(seed)
    format_mutator = {".json": _mutate_json, ".txt": _mutate_token, ".npy": _mutate_float}.get(
        file.suffix, _mutate_bytes
    )
    mutators = [
        _truncate_file,
        _mutate_bytes,
        format_mutator,
        format_mutator,
        format_mutator,
        format_mutator,
    ]
    fixed_cases = [b"", b"[" * 100_000] if file.suffix == ".json" else [b""]
    try:
        for data in [
            *fixed_cases,
            *(mutators[i % len(mutators)](original, rng) for i in range(count)),
        ]:
            file.write_bytes(data)
            yield
    finally:
        file.write_bytes(original)


def _choose_one(values, rng):
    return values[rng.integers(len(values))]


def _truncate_file(original, rng):
    return original[: rng.integers(len(original))]


def _mutate_bytes(original, rng):
    data = bytearray(original)
    for index in rng.integers(len(data), size=rng.integers(1, 4)):
        data[index] = rng.integers(256)
    return bytes(data)


def _mutate_token(original, rng):
    token = _choose_one(list(re.finditer(rb"\S+", original)), rng)
    return (
        original[: token.start()]
        + _choose_one(EDGE_CASE_TOKENS, rng).encode()
        + original[token.end() :]
    )


def _mutate_float(original, rng):
    data = np.frombuffer(original, float).copy()
    data[rng.integers(len(data))] = _choose_one(EDGE_CASE_FLOATS, rng)
    return data.tobytes()


def _mutate_json(original, rng):
    """Replaces or removes one value, at any depth."""
    root = [json.loads(original)]
    parent, key = root, 0
    while isinstance(value := parent[key], dict | list) and value and rng.random() < 0.85:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        parent, key = value, _choose_one(keys, rng)
    if parent is not root and rng.random() < 0.15:
        del parent[key]
    else:
        parent[key] = _choose_one(EDGE_CASE_VALUES, rng)
    return json.dumps(root[0]).encode()
