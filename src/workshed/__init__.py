"""A self-hosted Responses API with a computer."""
