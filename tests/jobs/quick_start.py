"""Imported first by a job, this takes a third off the time that torch needs to load and to exit.

The garbage collector would go through torch's objects many times, and find nothing. What the job makes afterwards is
collected as usual. An optimizer imports Dynamo anyway, and ranks that are forked then share that import. The examples,
`harm.py` and `pauses.py` do without this, so that the usual order of imports stays tested.
"""

import gc
import importlib

gc.disable()
importlib.import_module("torch._dynamo")
gc.freeze()
gc.enable()
