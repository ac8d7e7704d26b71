"""Errors that are also what torch's users catch."""

from torch.distributed import DistBackendError

from tensorway._collective.errors import as_runtime_error
from tensorway._errors import Error


def for_torch(error: Error) -> Error:
    return as_runtime_error(error, DistBackendError)
