"""One request to a model. All that knows a vendor's API is here."""
