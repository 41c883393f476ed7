import os

os.environ["OMP_NUM_THREADS"] = "1"  # the networks are tiny, and the workers share the cores
