"""Chat data: conversations, the template that renders them, and where the assistant speaks."""
