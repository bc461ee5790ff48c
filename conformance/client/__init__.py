"""The suite for DSPK clients (docs/client.md). It stands on both sides of one:

    generated.Engine -- rounds --> adapter: the client -- frames --> reference.dspk.chaos

A case is a scene, played on a `stage` once for each transport and mode. After each round the `judge` holds what crossed
the wire to the engine's true rows, and what the engine got to the worker's true answers. The `director` plays a scene
again before it believes a finding that a busy machine could have caused.
"""
