"""What model calls cost, and the actor that limits it."""
