"""For the hundreds of processes that the tests start: the cycle collector leaves torch's modules alone.

Searching them, during the import and at exit, takes over a quarter of a short process's time. What the process makes
afterwards is collected as usual. This imports nothing of disttune's, since tests look at what a process has imported.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader


class Loader(SourceFileLoader):
    def exec_module(self, module):
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            super().exec_module(module)
            gc.freeze()
        finally:
            if was_enabled:
                gc.enable()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or (spec := PathFinder.find_spec(name)) is None:
            return None
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
