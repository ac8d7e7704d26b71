"""The suite's peers and kinds of work."""

PEERS = ("tensorway", "zero_copy_store", "object_store")

ARRAY = "an array"
FAN_OUT = "4 readers"
TASK = "a task's result"
EMPTY = "10,000 empty tasks"
WIRE = "bytes on the wire ÷ value"

LIBRARIES = {
    "data": "Data, map_batches",
    "train": "Train, a tensor for each worker",
    "serve": "Serve, a call and its reply",
    "rllib": "RLlib, weights to env runners",
}
