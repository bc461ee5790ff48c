"""The suite for expert-cache simulators."""
