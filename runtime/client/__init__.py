"""What runs in any process that sends: `Ref`, and the client behind it."""
