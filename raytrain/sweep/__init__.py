"""`raytrain sweep`: one run for each combination of some settings, side by side on one cluster."""
