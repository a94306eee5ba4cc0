"""What is said in a conversation, and what it keeps of turns that did not finish."""
