"""The in-memory cases. Each is made from a seed, so every process builds the same arrays."""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist


class Case(NamedTuple):
    test_rows: int
    train_rows: int
    width: int
    k: int
    make: Callable[[np.random.Generator, int, int], np.ndarray]

    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the train and test rows, as float32."""
        rows = self.make(np.random.default_rng(0), self.train_rows + self.test_rows, self.width)
        rows = rows.astype(np.float32, copy=False)
        return rows[: self.train_rows], rows[self.train_rows :]

    def __str__(self) -> str:
        return f"{self.test_rows:,} × {self.train_rows:,} × {self.width:,}, {self.k}"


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


CASES = {
    "d128": Case(4096, 200_000, 128, 10, normal),
    "d768": Case(4096, 60_000, 768, 10, normal),
    "d16": Case(4096, 200_000, 16, 10, normal),
    "k100": Case(4096, 200_000, 128, 100, normal),
    "fashion": Case(10_000, 60_000, 784, 5, fashion),
    "course": Case(500, 5000, 3072, 5, pixels),
    "few-queries": Case(16, 1_000_000, 128, 10, normal),
    "few-train": Case(500_000, 3000, 18, 5, normal),
    "d3": Case(200_000, 200_000, 3, 5, normal),
    "outlier-dims": Case(2048, 100_000, 384, 10, outlier_columns),
    "far-clusters": Case(2048, 100_000, 128, 10, far_clusters),
}
if not FASHION_MNIST.exists():
    del CASES["fashion"]
