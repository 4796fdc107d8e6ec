"""`raytrain doctor`: takes a job's hosts and checks them, without training."""
