"""What any method needs to keep workers in step: the engine, the parameters, the header and the reducers."""
