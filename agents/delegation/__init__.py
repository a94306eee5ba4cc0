"""Tasks that an agent or any other actor gives to other actors."""
