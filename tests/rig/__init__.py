"""The test rig: a real kernel, recordings of it, a proxy that injects faults, and a client for the real process."""
