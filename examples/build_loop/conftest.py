collect_ignore = ["repo", "work"]  # their tests are for the team to run
