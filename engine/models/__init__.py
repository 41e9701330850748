"""Loading a model, and the ways to run one."""
