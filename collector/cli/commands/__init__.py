"""The commands that need more than a question's definition gives them."""
