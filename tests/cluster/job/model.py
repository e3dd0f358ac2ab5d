import ray_runtime as rr


@rr.op
def halve(x):
    if x < 0:
        raise ValueError(f"{x} is negative")
    return x / 2


@rr.program
def shrink(x):
    while abs(x) > 1:
        x = halve(x)
    return x
