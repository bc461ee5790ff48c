"""PP3Q: the sampled proposals of a DSPK worker."""

VERSION = 2
