"""The places where a shared cache can live. `base` has their interface, and `address` chooses one."""
