"""Making documents, context and conversations fit the window. Nothing is cut unless the job asks for it."""
