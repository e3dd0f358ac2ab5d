import sys

from model import shrink

import ray_runtime as rr

with rr.Runtime(shrink) as rt:
    print("pids", *(actor.pid for actor in rt.actors), flush=True)
    print("result", rt.run(float(sys.argv[1])))
