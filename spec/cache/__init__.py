"""Q4RT router traces and expert-cache replay."""

VERSION = 3
