"""Where stages run: on one device, in turn through one, or on Ray."""
