"""Python runs this at its start when the folder is on PYTHONPATH. The process then has SIMULATED_CARDS cards.

It waits for torch to be imported, since most of the processes that Ray starts never need it.
"""

import os
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder
from pathlib import Path

until_exit = ExitStack()


class AfterTorch:
    """An import hook."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name)
        load = spec.loader.exec_module

        def load_and_simulate(module):
            load(module)
            sys.path.append(str(Path(__file__).parents[2]))
            from simulated_cuda import turned_on

            until_exit.enter_context(turned_on(int(os.environ["SIMULATED_CARDS"])))

        spec.loader.exec_module = load_and_simulate
        return spec


sys.meta_path.insert(0, AfterTorch)
