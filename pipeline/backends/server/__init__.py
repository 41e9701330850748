"""A model server or a provider as a back end. Nothing here loads weights or imports torch."""
