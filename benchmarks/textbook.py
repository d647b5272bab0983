"""The five ways in which courses write k-nearest neighbours, as plainly as they do."""

import numpy as np
from scipy.stats import mode


def two_loops(train, test):
    distances = np.empty((len(test), len(train)))
    for i in range(len(test)):
        for j in range(len(train)):
            distances[i, j] = np.sqrt(np.sum((test[i] - train[j]) ** 2))
    return distances


def one_loop(train, test):
    distances = np.empty((len(test), len(train)))
    for i in range(len(test)):
        distances[i] = np.sqrt(np.sum((train - test[i]) ** 2, axis=1))
    return distances


def no_loops(train, test):
    squares = np.sum(test**2, axis=1)[:, None] + np.sum(train**2, axis=1) - 2 * (test @ train.T)
    return np.sqrt(np.maximum(squares, 0))


def looped_classifier(train, labels, test, k):
    predictions = np.empty(len(test), labels.dtype)
    for i in range(len(test)):
        distances = np.sqrt(np.sum((train - test[i]) ** 2, axis=1))
        predictions[i] = mode(labels[np.argsort(distances)[:k]]).mode
    return predictions


def broadcast_classifier(train, labels, test, k):
    distances = np.sqrt(np.sum((test[:, None, :] - train[None, :, :]) ** 2, axis=2))
    return mode(labels[np.argsort(distances, axis=1)[:, :k]], axis=1).mode
