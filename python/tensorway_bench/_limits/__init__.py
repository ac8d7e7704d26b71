"""The limits of the machine and the network, which transfers are compared with."""
