"""The DSPK and PP3Q suite for workers. The files are numbered so that the basic rules run first."""
