"""``ParameterOps`` in Triton. One launch covers any number of parameters, and the host never waits."""
