"""The GPU kernels in which a call spends its time."""

import tempfile
from collections import Counter
from pathlib import Path

import jax


def profile_kernels(function):
    """Runs `function` under JAX's profiler. Returns (kernel name, seconds), the slowest first."""
    seconds = Counter()
    with tempfile.TemporaryDirectory() as directory:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0
        with jax.profiler.trace(directory, profiler_options=options):
            function()
        (file,) = Path(directory).rglob("*.xplane.pb")
        for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
            streams = (line for line in plane.lines if line.name.startswith("Stream"))
            for event in (event for stream in streams for event in stream.events):
                seconds[event.name] += event.duration_ns / 1e9
    return seconds.most_common()
