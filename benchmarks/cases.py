"""The in-memory cases. Each is made from a seed, so every process builds the same arrays."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import embeddings

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


class Case(NamedTuple):
    test_rows: int
    train_rows: int
    width: int
    k: int
    make: Callable[[np.random.Generator, int, int], np.ndarray]
    target: float | None = None  # the ratio that we aim for
    dtype: type = np.float32
    suits_trees: bool = False

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the train and test rows."""
        rows = self.make(np.random.default_rng(0), self.train_rows + self.test_rows, self.width)
        rows = rows.astype(self.dtype, copy=False)
        return rows[: self.train_rows], rows[self.train_rows :]

    def __str__(self) -> str:
        return f"{self.test_rows:,} × {self.train_rows:,} × {self.width:,}, {self.k:,}"


def normal(random, rows, width):
    return random.standard_normal((rows, width), np.float32)


def pixels(random, rows, width):
    return random.integers(256, size=(rows, width))


def outlier_columns(random, rows, width):
    return normal(random, rows, width) * np.where(np.arange(width) < 2, 40, 1)


def far_clusters(random, rows, width):
    centres = 300 * normal(random, 8, width)
    return normal(random, rows, width) + centres[random.integers(8, size=rows)]


def fashion(random, rows, width):
    files = [FASHION_MNIST / f"{part}-images-idx3-ubyte.gz" for part in ("train", "t10k")]
    parts = [
        np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8, offset=16) for file in files
    ]
    return np.concatenate(parts).reshape(rows, width)


def doubles(random, rows, width):
    return random.standard_normal((rows, width))


def unscaled_table(random, rows, width):
    """Ten measurements whose spreads run from 1 to 10,000, and flags."""
    measured = random.lognormal(0, 0.6, (rows, 10)) * np.geomspace(1, 1e4, 10)
    return np.hstack([measured.round(2), random.random((rows, width - 10)) < 0.1])


def duplicates(random, rows, width):
    return normal(random, 50, width)[random.integers(50, size=rows)]


def few_distinct(random, rows, width):
    return np.vstack([duplicates(random, rows - 2048, width), normal(random, 2048, width)])


def sorted_by_class(random, rows, width):
    classes = random.integers(100, size=rows)
    classes[:-2048].sort()
    return normal(random, 100, width)[classes] + normal(random, rows, width)


def far_to_near(random, rows, width):
    return normal(random, rows, width) + np.linspace(20, 0, rows, dtype=np.float32)[:, None]


CASES = {
    "d128": Case(4096, 200_000, 128, 10, normal, 6),
    "d768": Case(4096, 60_000, 768, 10, normal, 4.5),
    "d16": Case(4096, 200_000, 16, 10, normal, 6),
    "k100": Case(4096, 200_000, 128, 100, normal, 5),
    "fashion": Case(10_000, 60_000, 784, 5, fashion, 10),
    "course": Case(500, 5000, 3072, 5, pixels, 2),
    "few-queries": Case(16, 1_000_000, 128, 10, normal, 1.5),
    "few-train": Case(500_000, 3000, 18, 5, normal, 4),
    "d3": Case(200_000, 200_000, 3, 5, normal, 1, suits_trees=True),
    "outlier-dims": Case(2048, 100_000, 384, 10, outlier_columns, 4),
    "far-clusters": Case(2048, 100_000, 128, 10, far_clusters, 3),
    "words": Case(4096, 46_000, 768, 10, embeddings.words),
    "sentences": Case(4096, 36_000, 384, 10, embeddings.sentences),
    "table": Case(20_000, 200_000, 30, 10, unscaled_table, suits_trees=True),
    "duplicates": Case(2048, 200_000, 64, 10, duplicates),
    "few-distinct": Case(2048, 200_000, 64, 10, few_distinct),
    "k1": Case(4096, 200_000, 128, 1, normal),
    "k1000": Case(2048, 200_000, 128, 1000, normal),
    "k-all": Case(2000, 5000, 32, 5000, normal),
    "float16": Case(2048, 200_000, 128, 10, normal, dtype=np.float16),
    "float64": Case(2048, 200_000, 128, 10, doubles, dtype=np.float64),
    "uint8": Case(2048, 200_000, 128, 10, pixels, dtype=np.uint8),
    "by-class": Case(2048, 200_000, 128, 10, sorted_by_class),
    "far-to-near": Case(2048, 200_000, 128, 10, far_to_near),
    "d6": Case(20_000, 200_000, 6, 10, normal, suits_trees=True),
    "d2-large": Case(2000, 4_000_000, 2, 5, normal, suits_trees=True),
    "d20000": Case(2000, 2000, 20_000, 5, normal),
    "one-query": Case(1, 1_000_000, 128, 10, normal),
}
if not FASHION_MNIST.exists():
    del CASES["fashion"]
