"""For the hundreds of processes that the tests start: the cycle collector leaves torch's modules alone.

Searching them, during the import and at exit, takes over a quarter of a short process's time. What the process makes
afterwards is collected as usual. This imports nothing of disttune's, since tests look at what a process has imported.
"""

import gc
import sys
from importlib.machinery import PathFinder, SourceFileLoader

LARGE = ("torch", "torch._dynamo", "torch._inductor.compile_fx")


class Loader(SourceFileLoader):
    def exec_module(self, module):
        import inspect

        was_enabled, frame_info = gc.isenabled(), inspect.getframeinfo
        gc.disable()
        # torch notes the file and line of each op. Finding the line's text, which it drops, would visit every module.
        inspect.getframeinfo = lambda frame, context=0: frame_info(frame, context)
        try:
            super().exec_module(module)
            if self.name == "torch":  # the others come later, when the process has objects of its own
                gc.freeze()
        finally:
            inspect.getframeinfo = frame_info
            if was_enabled:
                gc.enable()


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in LARGE or (spec := PathFinder.find_spec(name, path)) is None:
            return None
        spec.loader = Loader(name, spec.origin)
        return spec


sys.meta_path.insert(0, Finder)
