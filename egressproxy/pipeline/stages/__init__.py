"""The controls, one to a module. `pipeline.order` lists them."""
