"""Small ops and generators that the tests of natural Python share."""

import numpy as np

import ray_runtime as rr


@rr.op
def a(x):
    if np.any(x < 0):
        raise ValueError("negative")
    return x + 1


@rr.op
def b(x):
    return x * 2


@rr.op
class Store:
    def __init__(self):
        self.w = np.zeros(2)
        self.log = []

    def write(self, x):
        self.log.append(x)
        return len(self.log)

    def read(self):
        return self.log

    def pull(self):
        return self.w

    def push(self, g):
        self.w += g


store = Store()


def numbers(n):
    for i in range(n):
        yield a(i)


def buffers(n):
    buffer = np.zeros(5000)
    for i in range(n):
        buffer[:] = i
        yield buffer
