"""`tensorway run` puts this folder on ``PYTHONPATH``, so Python runs this before the program.

It leaves the process as it would otherwise be, but for a hook on the import of Ray.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _forget_this_folder() -> None:
    """Ray's own processes, which this one may start, must not run it too."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [path for path in sys.path if path != folder]
    paths = [path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != folder]
    if paths:
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def _enable_with_ray() -> None:
    import wrapt

    from tensorway_startup import OBJECTS

    capacity = int(os.environ.pop(OBJECTS, "0")) or None

    def enable(ray: object) -> None:
        from tensorway import Error

        try:
            # The package itself may be what is importing Ray, and have none of its names yet.
            from tensorway.ray._startup import enable

            enable(objects=True, capacity=capacity)
        except Error as error:
            # Raising would leave Ray half imported, and its own exit handlers would bury the cause.
            print(f"tensorway: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)

    wrapt.register_post_import_hook(enable, "ray")


def _run_the_one_that_this_hides() -> None:
    if (spec := importlib.machinery.PathFinder.find_spec(__name__)) and spec.loader:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_forget_this_folder()
try:
    _enable_with_ray()
except ModuleNotFoundError as error:
    print(f"tensorway: {sys.executable} runs without Tensorway: {error}", file=sys.stderr)
_run_the_one_that_this_hides()
