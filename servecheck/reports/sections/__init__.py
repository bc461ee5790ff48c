"""The figures, tables and plots that each measuring command adds to its output."""
