"""OCP's MX formats: blocks of 32 small floats that share a power of two, and the orders in which those are stored."""
