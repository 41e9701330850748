"""The engine as a back end: in this process, in a child or on Ray."""
