"""The pytest plugin, the ways to reach an implementation, and one suite per contract."""
