"""Carries the large tensors and arrays of ordinary Ray objects. Importing this loads no torch.

Ray still stores each object, counts its refs and reports its loss. But in place of its tensors, the
object has a ticket for them, and they lie in the *unit* of the node that made it.

    split          takes the tensors out of a value's pickle
    writer         puts them in the node's unit, or else in Ray's object as raw bytes
    reader         fetches them wherever Ray deserializes the object
    shared_arrays  maps the arrays that lie in Ray's store privately
    methods        lets an async actor run on while it fetches a call's arguments
    client         starts the node's unit, and calls it
    unit           the actor that holds a node's values, and its copies of other nodes'
"""

from tensorway._compat.ray import hooks
from tensorway.ray import _rdt  # noqa: F401
from tensorway.ray._objects import reader

# These wrappers go around those of direct refs. They are installed even if the job has not asked
# for them, since it may be handed such an object by a job that has.
if hooks.supports("objects"):
    reader.install()
