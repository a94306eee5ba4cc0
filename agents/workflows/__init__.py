"""Teams: workflows of stages, with reviews, gates and approvals. Each piece is an ordinary actor."""
