"""The one owner of live state. Only the event loop changes it."""
