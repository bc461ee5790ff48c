"""The suite for DSPK clients (docs/client.md). It plays both of a client's peers:

    generated.SimulatedEngine -- rounds --> the client, behind its adapter -- frames --> faulty_worker

A case defines a scenario: a function that plays rounds and injects faults through a `Harness`. The `ScenarioRunner`
runs it once for each transport and mode. After each round, `judge` compares the rows on the wire with the engine's, and
the drafts that the engine received with the worker's. The runner repeats a scenario before it reports a finding that a
busy machine could have caused.

The test files run in alphabetical order, which is from the simplest cases to the most involved.
"""
