"""One library on one case, in a process of its own: `python -m benchmarks.contestant TOOL CASE`.

It searches once for each line on its standard input, and answers with a line of JSON.
"""

import json
import os
import sys
import time

import numpy as np
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_info

from benchmarks.cases import CASES

CHECKED_ROWS = 200


def knnpipe_search():
    import knnpipe

    return lambda train, test, k: knnpipe.neighbors(train, test, k=k).indices


def faiss_search():
    import faiss

    return lambda train, test, k: faiss.knn(test, train, k)[1]


def estimator_search(estimator):
    def search(train, test, k):
        model = estimator(n_neighbors=k, algorithm="brute", n_jobs=-1).fit(train)
        return model.kneighbors(test)[1]

    return search


def sklearn_search():
    from sklearn.neighbors import NearestNeighbors

    return estimator_search(NearestNeighbors)


def intelex_search():
    from sklearnex.neighbors import NearestNeighbors

    return estimator_search(NearestNeighbors)


def kdtree_search():
    from scipy.spatial import KDTree

    return lambda train, test, k: KDTree(train).query(test, k, workers=os.cpu_count())[1]


TOOLS = {
    "knnpipe": knnpipe_search,
    "FAISS": faiss_search,
    "scikit-learn": sklearn_search,
    "intelex": intelex_search,
    "KDTree": kdtree_search,
}


def share_right(train, test, k, indices):
    """Return the share of sampled test rows whose set of neighbours is the float64 oracle's."""
    sample = np.linspace(0, len(test) - 1, min(CHECKED_ROWS, len(test))).astype(int)
    distances = cdist(test[sample], train)
    kth = np.partition(distances, k - 1, axis=1)[:, k - 1]
    return float(np.mean(np.take_along_axis(distances, indices[sample], 1).max(axis=1) <= kth))


def serve(tool, case):
    search, (train, test) = TOOLS[tool](), case.arrays()
    for request in sys.stdin:
        started = time.perf_counter()
        indices = search(train, test, case.k)
        answer = {"seconds": time.perf_counter() - started}
        if request.strip() == "check":
            answer["right"] = share_right(train, test, case.k, indices)
            answer["blas"] = sorted(
                f"OpenBLAS {pool['version']} ({pool['architecture']})"
                for pool in threadpool_info()
                if pool["internal_api"] == "openblas"
            )
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], CASES[sys.argv[2]])
