"""One library on one case, in a process of its own: `python -m benchmarks.contestant TOOL CASE`.

It searches once for each line on its standard input, and answers with a line of JSON.
"""

import json
import os
import sys
import time

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.cases import CASES

CHECKED_ROWS = 200


def knnpipe_search():
    import knnpipe

    def search(train, test, k):
        result = knnpipe.neighbors(train, test, k=k)
        search.screen = result.summary["screen"]
        return result.indices

    return search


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


def checked_rows(count):
    return np.linspace(0, count - 1, min(CHECKED_ROWS, count)).astype(int)


def serve(tool, case):
    search, (train, test) = TOOLS[tool](), case.arrays()
    for request in sys.stdin:
        started = time.perf_counter()
        indices = search(train, test, case.k)
        answer = {"seconds": time.perf_counter() - started}
        if request.strip() == "check":
            answer["indices"] = indices.reshape(len(test), -1)[checked_rows(len(test))].tolist()
            answer["screen"] = getattr(search, "screen", None)
            answer["blas"] = sorted(
                f"OpenBLAS {pool['version']} ({pool['architecture']})"
                for pool in threadpool_info()
                if pool["internal_api"] == "openblas"
            )
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], CASES[sys.argv[2]])
