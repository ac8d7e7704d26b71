"""What the store's suite calls its peers, its kinds of work and its readings."""

from tensorway.cli._common.units import GIB, KIB
from tensorway_bench._harness._case import Case

RIVALS = ("simple", "yuanrong", "mooncake")
BACKENDS = ("tensorway", *RIVALS)
"""Of TransferQueue."""
TRANSPORTS = {"rdt": "tensorway", "rdt_lend": "tensorway_lend", "nixl": "nixl"}
"""Of Ray."""
DIRECT = ("get", "store", "by_key", "merged")
"""With neither of them."""
EXPERIMENTS = ("units", "spill")
"""Also with neither, and only on one host."""
PEERS = (*BACKENDS, "fields", "crowd", *TRANSPORTS, *DIRECT, *EXPERIMENTS)

GET, PUT = "kv_batch_get", "kv_batch_put"
FIELDS_GET, FIELDS_PUT = f"{GET} by fields", f"{PUT} by fields"
FIELDS_LOOKUP = "kv_retrieve_meta by fields"
"""TransferQueue's own share of a get, which ends before it calls any backend."""
REFS, ONE_REF = "ray.get of a ref a key", "ray.get of one ref"
PLAIN, CAPPED = "without Ray", "without Ray, capped at 1.5 results"

ONE_KEY, FEW_UNITS, MANY_UNITS = "get of one key", "2 units", "many units"
BESIDE_FROZEN, HEALTHY, FROZEN = "get of a key on other units", "healthy", "one frozen"
SPILLED = "get of spilled values"

EXTRA = "extra memory"
MERGE_EXTRA = "extra memory to merge"
FAULTS = "values left behind, and lost or wrong"

FIELDS_CASE = Case(128 * KIB, 2048)
LARGEST_COMPARED = GIB
"""Above this, only Tensorway's batched ways run, and on one host: it is there to show a cliff."""
