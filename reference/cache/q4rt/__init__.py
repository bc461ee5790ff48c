"""The Q4RT file format: records in memory, reading and writing, and numpy views."""
