"""Which AMD target has which instruction: the intrinsics that may be emitted, their probes, and the stored answers."""
