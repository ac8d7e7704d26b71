"""What differs between the releases of torch that the tests run on."""

import torch
import torch.distributed as dist

IS_OLD = torch.__version__ < "2.16"
"""Whether the backend has to be a whole process group."""

if torch.__version__ < "2.13":
    all_gather_single = dist.all_gather_into_tensor
    reduce_scatter_single = dist.reduce_scatter_tensor
else:
    all_gather_single = dist.all_gather_single
    reduce_scatter_single = dist.reduce_scatter_single
