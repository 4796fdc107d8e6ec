"""`raytrain export`: a checkpoint's weights, for use elsewhere."""
