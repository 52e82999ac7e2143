"""A deterministic, prefetching data loader over a weighted mixture of scene collections."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import jax
import numpy as np

from nerfool_jax.errors import SceneTooSmallError, UserError
from nerfool_jax.scenes.scene import Scene
from nerfool_jax.training.example_sampler import Example, ExampleSampler

READER_THREAD_COUNT = 8  # Threads suffice, since image decoding releases the GIL.
PREFETCH_SIZE = 16  # In examples.
MAX_SCENE_ATTEMPTS = 100


@dataclass(frozen=True)
class Collection:
    """One dataset of the mixture. Its scenes are opened lazily, by index."""

    weight: float  # The unnormalized sampling probability.
    scene_count: int
    open_scene: Callable[[int], Scene]


@dataclass(frozen=True)
class DataLoader:
    """An infinite sequence of examples, each a function of `seed` and its index only.

    The number of consumed examples is therefore the loader's whole state, and any host can load
    any part of a batch: neither resuming nor changing the host count changes a step's examples.
    """

    collections: Sequence[Collection]
    sampler: ExampleSampler
    seed: int
    on_skip: Callable[[str], None] = lambda _: None  # Receives a message per skipped scene.

    def load_example(self, index: int) -> Example:
        """Returns the example at `index` in the sequence."""
        rng = np.random.default_rng([self.seed, index])
        return self.sampler.sample_example(self._sample_from_mixture(rng), rng)

    def iterate_batches(
        self, start_index: int, batch_size: int, local_indices: range
    ) -> Generator[tuple[np.ndarray, Example]]:
        """Yields this host's part of each batch: the example indices and the stacked examples.

        Args:
            start_index: The index of the first batch's first example.
            batch_size: The global batch size.
            local_indices: The indices within each batch that this host loads.
        """
        executor = ThreadPoolExecutor(READER_THREAD_COUNT)
        prefetched: deque[tuple[np.ndarray, list[Future[Example]]]] = deque()
        try:
            for batch_start in itertools.count(start_index, batch_size):
                indices = batch_start + np.array(local_indices)
                futures = [executor.submit(self.load_example, i) for i in indices.tolist()]
                prefetched.append((indices, futures))
                if len(prefetched) > max(2, PREFETCH_SIZE // len(local_indices)):
                    indices, futures = prefetched.popleft()
                    examples = (future.result() for future in futures)
                    yield indices, jax.tree.map(lambda *leaves: np.stack(leaves), *examples)
        finally:
            executor.shutdown(cancel_futures=True)

    def iterate_scenes(self, example_count: int) -> Iterator[Scene]:
        """Yields every scene that the first `example_count` examples can use, with repeats."""
        if example_count < sum(collection.scene_count for collection in self.collections):
            for index in range(example_count):
                yield self._sample_from_mixture(np.random.default_rng([self.seed, index]))
            return
        for collection in self.collections:
            for index in range(collection.scene_count):
                with contextlib.suppress(UserError):  # An unreadable scene gave no example.
                    yield collection.open_scene(index)

    def sample_scene(self, collection: Collection, rng: np.random.Generator) -> Scene:
        """Samples a scene uniformly, skipping those with too few views or too low a resolution.

        Large video datasets contain a few such clips. Raises `SceneTooSmallError` after
        `MAX_SCENE_ATTEMPTS` of them in a row, or if `collection` has no other scene.
        """
        for attempt in itertools.count(1):
            try:
                scene = collection.open_scene(int(rng.integers(collection.scene_count)))
                self.sampler.check_scene(scene)
                break
            except SceneTooSmallError as error:
                if attempt == MAX_SCENE_ATTEMPTS or collection.scene_count == 1:
                    raise
                self.on_skip(f"Skipping a training scene: {error}")
        return scene

    def _sample_from_mixture(self, rng: np.random.Generator) -> Scene:
        weights = np.array([collection.weight for collection in self.collections])
        collection = self.collections[rng.choice(len(weights), p=weights / weights.sum())]
        return self.sample_scene(collection, rng)
