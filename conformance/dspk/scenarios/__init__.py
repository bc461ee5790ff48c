"""The requests and request sequences that the test cases send."""
