"""The whole job as a FAISS user would script it: `python faiss_stream.py TRAIN TEST OUT K`."""

import sys

import numpy as np
import zarr
from faiss.contrib.exhaustive_search import knn_ground_truth

BLOCK_ROWS = 1 << 17  # measured to be faster than 2^15 or 2^19


def main(train_path, test_path, out, k):
    train, test = zarr.open_group(train_path, mode="r"), zarr.open_group(test_path, mode="r")
    features = train["X"]
    blocks = (features[row : row + BLOCK_ROWS] for row in range(0, features.shape[0], BLOCK_ROWS))
    _, indices = knn_ground_truth(test["X"][:], blocks, int(k))
    votes = train["y"][:][indices]
    labels = np.array([np.bincount(row).argmax() for row in votes])
    zarr.create_array(out, data=labels, overwrite=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
