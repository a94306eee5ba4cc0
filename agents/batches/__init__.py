"""The providers' batch APIs: turns that wait for hours, at half the price."""
