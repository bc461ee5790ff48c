"""The suite for trace preparers."""
