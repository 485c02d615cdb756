"""DeMo: a few coefficients of the momentum cross the wire each step."""
