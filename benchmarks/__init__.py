"""Speed as a ratio to the baselines. Run each as `python -m benchmarks.NAME --help`."""
