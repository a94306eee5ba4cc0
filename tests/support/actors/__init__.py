"""The actors that several test files share."""
