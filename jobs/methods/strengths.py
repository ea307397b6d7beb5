"""How hard the methods that steer may push. They all choose from one grid, to be comparable."""

STRENGTHS = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)  # the edit's norm over the residual's
