"""Statistics that the suites share: noise, sequential tests and tests of random draws."""
