"""Every Python that a test starts runs this first.

The tests' trainings are tiny. Collecting garbage among PyTorch's modules, as they load and at the exit, would be
two fifths of their cost. A process that imports no PyTorch, such as trainmon, is left as it is.
"""

import atexit
import gc
import sys


class AtImport:
    @staticmethod
    def find_spec(name, *_):
        if name == "torch":
            gc.set_threshold(10**6)
            atexit.register(gc.freeze)


sys.meta_path.insert(0, AtImport)
