"""From a request to a configuration: ids, pins, and the tables of measured defaults."""
