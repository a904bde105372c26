"""Messages and the chats that they go to."""
